"""The steps of each kind of request, in no API's shape."""
