"""What callers send and get back: requests, replies and refusals."""
