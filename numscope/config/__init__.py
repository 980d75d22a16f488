"""What users set: capture's settings, plans, cards and the options of analyses."""
