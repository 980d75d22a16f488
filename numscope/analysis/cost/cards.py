"""TRANSITIONAL: import from numscope.config.cards."""

from numscope.config.cards import CARDS, load_card

__all__ = ["CARDS", "load_card"]
