"""Whether this torch loads its old non-zip format without running code. 2.16 does not."""

import io
import pickle

import torch


def loads_old_format():
    torch.save(torch.ones(1), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
