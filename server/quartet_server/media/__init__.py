"""From the bytes that users send to upright RGB pixels and mono samples."""
