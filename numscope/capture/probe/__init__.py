"""The probe: it runs a captured batch once more with slightly moved weights, for closer scores.

It runs when the script calls `backward`, on a copy of the model's state (`state`) and with the same
choice of experts (`routing`). `loss` differentiates what the script did with the model's output.
"""
