"""Locations, buckets, and answers that only other file systems and Amazon's S3 give."""

import errno
import os
import secrets
import stat

import pytest
import torch

import numscope
from numscope.errors import InputError, StoreError
from numscope.store.filesystem import open_files, s3
from tests.processes import python
from tests.records import record_of, rows, writer_for


@pytest.fixture
def bucket(s3_server):
    return open_files(f"s3://bucket/{secrets.token_hex(4)}")


def answering(monkeypatch, method, answers):
    """The next calls of S3's `method` get these answers, as s3fs passes them on."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    client = s3._connect(os.getpid())
    real = client._call_s3

    async def call(name, *args, **kwargs):
        if name != method or not answers:
            return await real(name, *args, **kwargs)
        if "Error" in (answer := answers.pop()):
            raise translate_boto_error(ClientError(answer, name))
        return answer

    monkeypatch.setattr(client, "_call_s3", call)


def test_a_conflict_between_two_creators_is_tried_again(bucket, monkeypatch):
    conflict = {"Error": {"Code": "ConditionalRequestConflict", "Message": "a conflict"}}
    monkeypatch.setattr(s3, "CONFLICT_PAUSES", (0, 0))
    answering(monkeypatch, "put_object", answers := [conflict] * 2)
    assert bucket.create("run.json", b"first")
    answers += [conflict]
    assert not bucket.create("run.json", b"second")
    assert bucket.read("run.json") == b"first"
    answers += [conflict] * 3
    with pytest.raises(StoreError, match="a conflict"):
        bucket.create("other.json")


def test_a_listing_of_several_pages_is_whole(bucket, monkeypatch):
    monkeypatch.setattr(s3, "PAGE_KEYS", 2)
    for path in ("top/a", "top/b c+é", "top/d/1", "top/d/2", "top/e", "top/.draft", "top2/f"):
        bucket.create(path)
    assert bucket.names("top") == ["a", "b c+é", "d", "e"]
    assert bucket.names("top/a") == []
    assert bucket.names("nothing") == []


def test_a_refused_deletion_is_an_error(bucket, monkeypatch):
    bucket.create("raw/c.0", b"words")
    answering(monkeypatch, "delete_objects", [{"Errors": [{"Code": "AccessDenied"}]}])
    with pytest.raises(StoreError, match=r"raw/c\.0 was not deleted"):
        bucket.remove("raw")
    bucket.remove("raw")
    assert bucket.names("raw") == []


@pytest.mark.parametrize(("number", "works"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_folder_need_not_have_fsync(tmp_path, monkeypatch, number, works):
    def fsync(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    if works:
        writer_for(tmp_path).write([record_of(torch.ones(3))])
        assert rows(numscope.open(tmp_path), "select numel from tensors") == [(3,)]
    else:
        with pytest.raises(StoreError, match="Input/output error"):
            writer_for(tmp_path)


def test_a_folders_name_means_nothing_to_duckdb_or_zarr(tmp_path):
    folder, x = tmp_path / "step=7" / "llama::fp8 [a]", torch.arange(6.0)
    writer_for(folder).write([record_of(x, raw=True)])
    store = numscope.open(folder)
    [(tensor_id, step)] = rows(store, "select tensor_id, step from tensors")
    assert step == 0
    assert torch.equal(store.tensor(tensor_id), x)


@pytest.mark.parametrize("url", ["gs://b/k", "s3://", "s3://b/../k", "s3://b/k*", "s3:/b/k"])
def test_an_unusable_url_is_refused(url):
    with pytest.raises(InputError, match="s3://"):
        numscope.open(url)


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(StoreError, match="s3://no-such-bucket"):
        writer_for("s3://no-such-bucket/store")


@pytest.mark.parametrize(
    ("region", "constraint"),
    [("eu-west-1", "eu-west-1"), pytest.param("us-east-1", None, marks=pytest.mark.thorough)],
)
def test_a_new_bucket_is_in_the_configured_region(s3_server, tmp_path, region, constraint):
    # In a process of its own, as a process keeps its connection to S3.
    create = (
        f"from numscope.store.read.store import create_store; create_store('s3://in-{region}/a')"
    )
    python("-c", create, cwd=tmp_path, AWS_DEFAULT_REGION=region, AWS_REGION=region)
    found = s3_server.call_s3("get_bucket_location", Bucket=f"in-{region}")
    assert found["LocationConstraint"] == constraint
