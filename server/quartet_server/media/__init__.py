"""Decodes the images and recordings that users send, and encodes the speech that they get back."""
