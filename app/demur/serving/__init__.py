"""The way of an upload: from the request's body to a stored assessment."""
