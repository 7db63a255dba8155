"""Rebuild datasets/ from Debian's r-cran-mlbench and weka packages and from scikit-learn.

apt-get download r-cran-mlbench weka
for package in *.deb; do dpkg -x "$package" unpacked; done
pip install rdata scikit-learn
python scripts/build_datasets.py unpacked
"""

import gzip
import hashlib
import io
import json
import sys
from pathlib import Path

import pandas as pd
import rdata
from scipy.io import arff
from sklearn import datasets

DATASET_DIRECTORY = Path(__file__).parent.parent / "datasets"
MAX_UNCOMPRESSED_BYTES = 20_000

# origin: (package, the licence that the package declares)
ORIGINS = {
    "mlbench": ("R package mlbench 2.1-3", "GPL-2.0"),
    "weka": ("WEKA 3.6.14", "GPL-2.0-or-later"),
    "sklearn": ("scikit-learn", "BSD-3-Clause"),
}

# name: (origin, name in the origin, title, credit from the origin's documentation)
DATASETS = {
    "glass": ("mlbench", "Glass", "Glass identification", "B. German; donor Vina Spiehler"),
    "zoo": ("mlbench", "Zoo", "Zoo animals", "Richard S. Forsyth"),
    "iris": ("sklearn", "iris", "Iris plants", "R. A. Fisher; donor Michael Marshall"),
    "wine": ("sklearn", "wine", "Wine cultivars", "M. Forina and others"),
    "wdbc": (
        "sklearn",
        "breast_cancer",
        "Wisconsin diagnostic breast cancer",
        "William H. Wolberg, W. Nick Street and Olvi L. Mangasarian",
    ),
    "digits": ("sklearn", "digits", "Handwritten digits", "E. Alpaydin"),
    "sonar": ("mlbench", "Sonar", "Sonar, mines and rocks", "Terry Sejnowski and R. Paul Gorman"),
    "ionosphere": (
        "mlbench",
        "Ionosphere",
        "Ionosphere radar returns",
        "Space Physics Group, Johns Hopkins University; donor Vince Sigillito",
    ),
    "pima": (
        "mlbench",
        "PimaIndiansDiabetes",
        "Pima Indians diabetes",
        "National Institute of Diabetes and Digestive and Kidney Diseases; donor Vincent Sigillito",
    ),
    "vehicle": ("mlbench", "Vehicle", "Vehicle silhouettes", "Pete Mowforth and Barry Shepherd, Turing Institute"),
    "vowel": ("mlbench", "Vowel", "Vowel recognition", "Deterding's data; creator Tony Robinson"),
    "segment": (
        "weka",
        "segment-challenge + segment-test",
        "Image segmentation",
        "Vision Group, University of Massachusetts; donor Carla Brodley",
    ),
    "satimage": ("mlbench", "Satellite", "Landsat satellite images", "Ashwin Srinivasan, University of Strathclyde"),
    "wisconsin": ("mlbench", "BreastCancer", "Wisconsin breast cancer", "William H. Wolberg; donor Olvi Mangasarian"),
    "credit-g": ("weka", "credit-g", "German credit", "Hans Hofmann, Universität Hamburg"),
    "vote": ("weka", "vote", "1984 congressional votes", "Congressional Quarterly Almanac; donor Jeff Schlimmer"),
    "soybean": (
        "weka",
        "soybean",
        "Soybean diseases",
        "R. S. Michalski and R. L. Chilausky; donors Ming Tan and Jeff Schlimmer",
    ),
    "breast-cancer": (
        "weka",
        "breast-cancer",
        "Ljubljana breast cancer",
        "M. Zwitter and M. Soklic, Institute of Oncology, University Medical Centre, Ljubljana",
    ),
    "dna": ("mlbench", "DNA", "Primate splice junctions", "Genbank 64.1; donors G. Towell, M. Noordewier, J. Shavlik"),
    "letter": ("mlbench", "LetterRecognition", "Letter recognition", "David J. Slate"),
    "shuttle": ("mlbench", "Shuttle", "Statlog shuttle", "Jason Catlett"),
}
REGRESSION_DATASETS = {
    "diabetes": (
        "sklearn",
        "diabetes",
        "Diabetes progression",
        "Bradley Efron, Trevor Hastie, Iain Johnstone and Robert Tibshirani",
    ),
    "cpu": ("weka", "cpu", "Relative CPU performance", "Phillip Ein-Dor and Jacob Feldmesser; donor David W. Aha"),
    "housing": (
        "mlbench",
        "BostonHousing2",
        "Boston house values, 1970",
        "D. Harrison and D. L. Rubinfeld; corrected by O. W. Gilley and R. Kelley Pace",
    ),
    "ozone": ("mlbench", "Ozone", "Los Angeles ozone, 1976", "Leo Breiman and Jerome H. Friedman"),
    "servo": ("mlbench", "Servo", "Servo rise time", "Karl Ulrich; donor Ross Quinlan"),
}
DEFAULT_REPOSITORY = "UCI Machine Learning Repository"
REPOSITORIES = {"diabetes": "Efron et al. (2004)", "housing": "StatLib", "ozone": "Breiman and Friedman (1985)"}
DROPPED_COLUMNS = {"wisconsin": ["Id"], "housing": ["town", "tract", "lon", "lat", "medv", "b"]}
OZONE_COLUMNS = [
    *("month", "day_of_month", "day_of_week", "ozone", "pressure_height", "wind_speed", "humidity"),
    *("temperature_sandburg", "temperature_el_monte", "inversion_height", "pressure_gradient"),
    *("inversion_temperature", "visibility"),
]
# name: (the subject column in the origin, its name in the bundled file)
SUBJECT_COLUMNS = {"vowel": ("V1", "speaker_id")}


def load_mlbench(root: Path, name: str) -> pd.DataFrame:
    """Load an mlbench data set from the packages extracted under `root`, with the target last."""
    frame = rdata.read_rda(root / f"usr/lib/R/site-library/mlbench/data/{name}.rda", default_encoding="utf-8")[name]
    frame.columns = [str(column) for column in frame.columns]
    if name == "LetterRecognition":
        frame["lettr"] = frame.pop("lettr")
    if name == "BostonHousing2":
        frame["chas"], frame["cmedv"] = frame["chas"].astype(int), frame.pop("cmedv")
    if name == "Ozone":
        frame = frame.set_axis(OZONE_COLUMNS, axis="columns").dropna(subset="ozone")
        frame["ozone"] = frame.pop("ozone")
    if name == "Servo":  # mlbench stores the factor codes of the rise times, which are their dense ranks
        frame = frame.astype({"Pgain": int, "Vgain": int}).rename(columns={"Class": "rise_time_rank"})
    if name in ("BreastCancer", "Ionosphere", "Ozone"):  # R stores these measurements as factors
        frame = frame.astype(dict.fromkeys(frame.columns[:-1], float))
    for column in frame.select_dtypes(["bool", "boolean"]):
        frame[column] = frame[column].map({True: "true", False: "false"})
    return frame


def load_weka(root: Path, file_stems: str) -> pd.DataFrame:
    """Load and concatenate the WEKA example files that `file_stems` joins with " + "."""
    frames = []
    for file_stem in file_stems.split(" + "):
        text = (root / f"usr/share/doc/weka/examples/{file_stem}.arff").read_text()
        rows, _ = arff.loadarff(io.StringIO(text.replace(", ", ",")))  # SciPy does not strip spaces
        frames.append(pd.DataFrame(rows))
    frame = pd.concat(frames, ignore_index=True)
    if file_stems == "cpu":
        frame = frame.rename(columns={"class": "performance"})
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = frame[column].str.decode("ascii").replace("?", None)
    return frame


def load_sklearn(_: Path, name: str) -> pd.DataFrame:
    """Load a scikit-learn data set, with its class names or target values in the last column."""
    if name == "diabetes":
        return datasets.load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progression"})
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    return bunch.data.assign(**{"class": bunch.target_names[bunch.target].astype(str)})


def main(root: Path) -> None:
    """Write every data set and catalog.json from the packages extracted under `root`."""
    readers = {"mlbench": load_mlbench, "weka": load_weka, "sklearn": load_sklearn}
    catalog = {}
    for name, (origin, original_name, title, credit) in (DATASETS | REGRESSION_DATASETS).items():
        frame = readers[origin](root, original_name).drop(columns=DROPPED_COLUMNS.get(name, []))
        original_subject_column, subject_column = SUBJECT_COLUMNS.get(name, (None, None))
        features = frame.iloc[:, :-1]
        if subject_column:
            features = features.drop(columns=original_subject_column)
            subjects = frame.pop(original_subject_column)
            frame.insert(features.shape[1], subject_column, subjects)
        content = frame.to_csv(index=False, float_format="%.15g", lineterminator="\n").encode()
        is_compressed = len(content) > MAX_UNCOMPRESSED_BYTES
        file_name = f"{name}.csv.gz" if is_compressed else f"{name}.csv"
        (DATASET_DIRECTORY / file_name).write_bytes(gzip.compress(content, mtime=0) if is_compressed else content)
        package, license_name = ORIGINS[origin]
        catalog[name] = {
            "title": title,
            "file": file_name,
            "rows": len(frame),
            "features": features.shape[1],
            "classes": 0 if name in REGRESSION_DATASETS else frame.iloc[:, -1].nunique(),
            "missing": int(frame.isna().sum().sum()),
            "target": frame.columns[-1],
            "nominal": list(features.select_dtypes(exclude="number")),
            "source": f"{REPOSITORIES.get(name, DEFAULT_REPOSITORY)}, through {package} ({original_name})",
            "credit": credit,
            "licence": license_name,
            "checksum": hashlib.sha256(content).hexdigest(),
            **({"subject_column": subject_column} if subject_column else {}),
        }
    (DATASET_DIRECTORY / "catalog.json").write_text(
        json.dumps(catalog, indent=1, ensure_ascii=False) + "\n", encoding="utf-8"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
