"""Modelled memory, memory traffic and step time of a model on a card. Nothing here is measured.

A config.json or a run's `recorded_step` becomes an `Architecture`, to which a plan gives recipes.
`memory` and `work` cost one block on the card that `hardware` models, and `stages` adds blocks up.
`estimate` answers.
"""
