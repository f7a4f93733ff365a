"""A folder of runs as one study: its table of results, their summary over seeds, and the files for a paper."""
