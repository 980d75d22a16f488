"""Attaches capture for the user: from a framework's callback, or around an unchanged script."""
