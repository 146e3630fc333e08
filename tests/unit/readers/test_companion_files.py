"""Tests of the removal of indexes and tables from a list of inputs."""

from pathlib import Path

import pytest

from dimred_dask.readers.genotypes.companion_files import remove_companion_files


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [
        ("c1.bgen c1.bgen.bgi c1_s487.sample c2.bgen c2.sample", "c1.bgen c2.bgen"),
        ("c1.vcf.gz c1.vcf.gz.tbi c2.bcf c2.bcf.csi", "c1.vcf.gz c2.bcf"),
        ("a.bed a.bim a.fam b.pgen b.pvar.zst b.psam c.ped.gz c.map", "a.bed b.pgen c.ped.gz"),
        # A table is kept if its genotype file is not listed, because it identifies its fileset.
        ("a.bed b.bim a.1.bim other/a.bim a_s1.fam", "a.bed b.bim a.1.bim other/a.bim a_s1.fam"),
    ],
)
def test_companions_of_listed_files_are_removed(names, expected_names):
    paths = remove_companion_files(list(map(Path, names.split())))
    assert paths == list(map(Path, expected_names.split()))
