"""The HTTP API. A route parses its request, calls one function and returns the result as JSON."""
