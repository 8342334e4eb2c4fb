"""The ModelDeployment resource: its fields, its rules, and the CRD and reference that are generated from them."""
