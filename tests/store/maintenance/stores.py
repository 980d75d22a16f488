"""Small runs that have every kind of array and nested row."""

import dataclasses

import torch

import numscope
from numscope.schema.records import Event, Scalar
from tests.records import record_of, writer_for


def write_steps(writer, steps):
    for step in steps:
        record = record_of(torch.tensor([1.0, step]), ["fp8", "mxfp4"], raw=True, step=step)
        record = dataclasses.replace(record, statistics=(("mine", step),))
        writer.write([record, Scalar(0, step, 0, "loss", step), Event(0, step, 0, 1.0, "k", "m")])


def store_with(place, steps, run="run"):
    write_steps(writer_for(place.url, run), range(steps))
    return numscope.open(place.url)
