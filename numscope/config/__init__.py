"""What users set: capture's settings, plans, cards, a model's config.json and analyses' options.

An `Option` declares each once. `values` parses single values, and `specs` says how they nest.
`documents` checks a file with pydantic and keywords without it, and words the errors of both.
"""
