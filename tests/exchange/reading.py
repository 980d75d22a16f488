"""What an import would store, found without the cost of measuring and storing it."""

from numscope.exchange.discovery import discover
from numscope.exchange.readers.tensor_files import open_tensor_file
from numscope.exchange.sites.scanning import scan_files


def scanned(path):
    """The tensors by name, and what is skipped."""
    files, skipped = discover(path)
    found, unread = scan_files(files, None, 1)
    return {tensor.site.name: tensor for tensor in found}, skipped + unread


def tensors_in(path):
    found, skipped = scanned(path)
    assert [item for item in skipped if item.failed] == []
    return {name: tensor.load(open_tensor_file) for name, tensor in found.items()}
