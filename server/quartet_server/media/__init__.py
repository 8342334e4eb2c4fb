"""Decodes the images, recordings and videos that users send, and encodes the speech that they get back."""
