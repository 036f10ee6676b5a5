"""One module for each request."""
