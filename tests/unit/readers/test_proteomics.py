"""Tests of the tables of proteomics software."""

import pandas as pd
import pytest

import dimred_dask as dr
from helpers.tables import assert_matches_frame, make_count_frame

INTENSITIES = make_count_frame()
PEPTIDE_COUNTS = INTENSITIES % 7
SHEET = pd.DataFrame({"sample": INTENSITIES.columns, "group": list("ababab")})
# For each program: the title of the identifiers, other numeric columns, and the title of a sample.
LAYOUTS = {
    "MaxQuant": (
        "Protein IDs",
        ["Intensity", "Score", "Peptides S0", "iBAQ peptides"],
        "Intensity {}",
    ),
    "DIA-NN": (
        "Protein.Group",
        ["N.Sequences", "Proteotypic", "Precursor.Charge"],
        "D:\\raw\\{}.d",
    ),
    "FragPipe": ("Protein", ["Protein Probability", "S0 Spectral Count"], "{} MaxLFQ Intensity"),
    "Spectronaut": ("PG.ProteinGroups", ["PG.Qvalue"], "[1] {}.raw.PG.Quantity"),
    "Proteome Discoverer": ("Accession", ["# PSMs", "MW [kDa]"], "Abundance: F1: {}"),
}


def write_table(directory, frame, index_title="Protein IDs"):
    frame.rename_axis(index_title).to_csv(directory / "proteins.txt", sep="\t")
    return directory / "proteins.txt"


@pytest.mark.parametrize("software", LAYOUTS)
def test_single_quantity_is_selected_without_value_columns(tmp_path, software):
    index_title, other_titles, template = LAYOUTS[software]
    expected = INTENSITIES.rename(columns=template.format)
    statistics = pd.DataFrame(dict.fromkeys(other_titles, PEPTIDE_COUNTS.S0)).assign(Genes="A;B")
    path = write_table(tmp_path, statistics.join(expected), index_title)
    data = dr.open(path)
    assert_matches_frame(data, expected, tmp_path)
    assert list(data.features.annotations) == ["Genes"]
    if software != "Proteome Discoverer":
        data = dr.open(path, sample_sheet=SHEET)
        assert data.samples.annotations["group"].tolist() == list("ababab")


@pytest.mark.parametrize(
    "template",
    ["{} Razor Intensity", "[1] {}.d.PG.Quantity", "[1] {}.raw.EG.TotalQuantity (Settings)"],
)
def test_titles_match_the_names_of_a_sample_sheet(tmp_path, template):
    path = write_table(tmp_path, INTENSITIES.rename(columns=template.format), "id")
    data = dr.open(path, samples="columns", sample_sheet=SHEET)
    assert data.samples.annotations["group"].tolist() == list("ababab")


def test_fragpipe_group_numbers_are_not_the_identifiers(tmp_path):
    expected = INTENSITIES.add_suffix(" Razor Intensity")
    frame = expected.assign(**{"Protein Probability": 1.0}).rename_axis("Protein").reset_index()
    path = write_table(tmp_path, frame.set_axis(frame.index // 2 + 679), "Protein Group")
    assert_matches_frame(dr.open(path), expected, tmp_path)


def test_several_quantities_require_value_columns(tmp_path):
    expected = INTENSITIES.add_prefix("LFQ intensity ")
    frame = pd.concat([expected, (3 * INTENSITIES).add_prefix("Intensity ")], axis=1)
    # Lists of spectra exceed the cell length limit of the csv module.
    frame["MS/MS IDs"] = ["1;" * 100_000, *["4"] * (len(frame) - 1)]
    path = write_table(tmp_path, frame)
    with pytest.raises(dr.InputError, match=r"MaxQuant.*\n.*--value-columns '\^LFQ.* for 6 col"):
        dr.open(path, samples="columns")
    assert_matches_frame(dr.open(path, value_columns="^LFQ intensity"), expected, tmp_path)


def test_table_without_known_quantity_is_a_plain_table(tmp_path):
    assert_matches_frame(dr.open(write_table(tmp_path, INTENSITIES)), INTENSITIES, tmp_path)


def test_filtered_quantity_is_missing(tmp_path):
    frame = INTENSITIES.add_suffix(".PG.Quantity").astype(str)
    frame.iloc[1:, 2] = "Filtered"
    data = dr.open(write_table(tmp_path, frame, "PG.ProteinGroups"))
    assert data.shape == INTENSITIES.T.shape
    with pytest.raises(dr.InputError, match=r"line 3, column 4 .*missing \('Filtered'\)"):
        dr.PCA(2).fit(data)


def test_long_report_is_rejected(tmp_path):
    frame = pd.DataFrame({"Run": "S0", "Precursor.Quantity": INTENSITIES.S0, "RT": 1.5})
    with pytest.raises(dr.InputError, match="a row for each precursor in each run.*pg_matrix"):
        dr.open(write_table(tmp_path, frame, "Protein.Group"), samples="columns")


def test_decoys_and_contaminants_are_reported(tmp_path, invoke_cli):
    flagged_names = ["REV__P1", "P2;P3", "P4", "CON__P5"]
    expected = INTENSITIES.add_prefix("Intensity ")
    expected.index = [*flagged_names, *expected.index[4:]]
    flags = {"Reverse": {"REV__P1": "+"}, "Potential contaminant": {"P2;P3": "+", "P4": "+"}}
    frame = expected.join(pd.DataFrame(flags))
    assert not dr.open(write_table(tmp_path, frame[4:])).notes
    path = write_table(tmp_path, frame)
    (tmp_path / "flagged.txt").write_text("\n".join(flagged_names))
    result = invoke_cli("pca", path, "--exclude", "flagged.txt", "-k", "2", "-o", "pca.zarr")
    causes = "1 flagged in 'Reverse', 2 flagged in 'Potential contaminant', 1 named like 'CON__P5'"
    assert causes in result.stderr
    assert dr.load("pca.zarr").feature_names_.tolist() == list(expected.index[4:])
