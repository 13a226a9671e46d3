"""One HTML page and one CSV file about the results of one or more jobs."""
