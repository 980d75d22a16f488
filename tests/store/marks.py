import pytest

from tests.marks import thorough

# For a test of `place` that takes seconds on moto's server, with the requests of other tests.
S3_IS_THOROUGH = pytest.mark.parametrize("place", ["disk", thorough("s3")], indirect=True)
