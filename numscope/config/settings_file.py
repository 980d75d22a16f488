"""TRANSITIONAL: import `load_settings` from numscope.config.settings."""

from numscope.config.settings import load_settings

__all__ = ["load_settings"]
