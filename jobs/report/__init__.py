"""What a comparison leaves in its run: compare.json, answers.csv, the HTML page and its figures."""
