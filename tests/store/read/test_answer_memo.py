"""An answer lists each table once, and the next answer lists it again."""

import collections

import torch

import numscope
from numscope import analysis
from numscope.store.answer_memo import one_answer
from numscope.store.filesystem.files import LocalFiles
from numscope.store.maintenance.removal import delete_run
from numscope.store.read.store import open_run
from numscope.store.sql import views
from tests.records import record_of, writer_for


def test_an_analysis_lists_each_table_once_and_the_next_sees_a_new_step(tmp_path, monkeypatch):
    writer, listed, names = writer_for(tmp_path), collections.Counter(), LocalFiles.names
    monkeypatch.setattr(LocalFiles, "names", lambda *own: listed.update(own[1:]) or names(*own))
    store = numscope.open(tmp_path)
    for step in range(2):
        writer.write([record_of(torch.ones(3), ["fp8"], step=step)])
        listed.clear()
        assert analysis.verdicts(store, recipes="fp8").steps == tuple(range(step + 1))
        assert {count for folder, count in listed.items() if "receipts" in folder} == {1}


def test_a_query_whose_files_are_removed_lists_them_again(tmp_path, monkeypatch):
    writer_for(tmp_path).write([record_of(torch.ones(3))])
    run, with_tables = open_run(store := numscope.open(tmp_path)), views.with_tables

    def deleting_first(*arguments):
        monkeypatch.setattr(views, "with_tables", with_tables)
        delete_run(store, "run")
        return with_tables(*arguments)

    monkeypatch.setattr(views, "with_tables", deleting_first)
    with one_answer():
        assert run.rows("SELECT count(*) AS n FROM tensors") == [{"n": 0}]
