"""`serve --create` makes a bucket in the region that the user's settings name."""

import pytest

from tests.processes import python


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
