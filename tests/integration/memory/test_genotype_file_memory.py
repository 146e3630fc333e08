"""Peak memory stays within the budget on a genotype file that is larger than the budget."""

import gzip

import pytest
import xarray
from dask.utils import parse_bytes

from helpers.genotypes import simulate_genotypes, write_vcf
from helpers.memory import measure_peak_memory, requires_linux

pytestmark = [pytest.mark.long, requires_linux]


def test_vcf_is_parsed_in_bounded_blocks(rng, tmp_path):
    repeat_count = 300
    text = write_vcf(tmp_path / "x.vcf", simulate_genotypes(rng, 100, 200)).read_bytes()
    header, separator, records = text.partition(b"\ts99\n")
    records = records.replace(b"\t.\tGT", b"\tNOTE=" + b"x" * 10_000 + b"\tGT")
    assert len(records) * repeat_count > parse_bytes("600MB")
    path = tmp_path / "x.vcf.gz"
    path.write_bytes(gzip.compress(header + separator) + gzip.compress(records) * repeat_count)
    output = tmp_path / "out.zarr"
    assert measure_peak_memory("450MB", "pca", path, "-k", 2, "-o", output) < parse_bytes("450MB")
    assert xarray.open_zarr(output).sizes["feature"] == 200 * repeat_count
