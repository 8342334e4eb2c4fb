# Changes that the comparison lists and that break nothing, such as a CEL rule or a pattern that became looser.
# Each key is a line of the failing test, whole, and its value says why all that was valid is still valid.
{}
