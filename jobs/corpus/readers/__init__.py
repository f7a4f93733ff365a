"""A module for each format. A reader fills a `Source` with what it finds."""
