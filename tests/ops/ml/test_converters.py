"""Models that scikit-learn, LightGBM and XGBoost have trained, against those libraries' own predictions."""

import importlib

import numpy as np
import pytest

import onnxgpu
from onnxgpu.validation.reference import evaluate
from tests.ops.ml.support import assert_alike

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
FEATURES = 6
NAMES = np.array(["ash", "birch", "cedar", "elm"], object)


def made(name, **parameters):
    module, _, attribute = name.rpartition(".")
    pytest.importorskip(module)
    return getattr(importlib.import_module(module), attribute)(**parameters)


def data(classes, count, seed, missing=0.0):
    """Returns rows, whose first feature is a category, and their classes. With no classes, it returns numbers."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, FEATURES), np.float32)
    x[:, 0] = rng.integers(12, size=count)
    y = np.sin(x[:, 0] * 5) + x[:, 1] * x[:, 2] + x[:, 3] + rng.standard_normal(count) / 3
    x[rng.random(x.shape) < missing] = np.nan
    return x, np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y


def converted(estimator, x):
    library = type(estimator).__module__.partition(".")[0]
    if "HistGradient" in type(estimator).__name__:
        pytest.importorskip("onnx", "1.24")  # skl2onnx gives Booleans as integers, which onnx 1.23 cannot store
    if library == "sklearn":
        options = {"zipmap": False} if hasattr(estimator, "classes_") else None
        return pytest.importorskip("skl2onnx").to_onnx(estimator, x[:1], options=options, target_opset=17)
    tools = pytest.importorskip("onnxmltools")
    inputs = [("X", tools.convert.common.data_types.FloatTensorType([None, FEATURES]))]
    if library == "lightgbm":
        return tools.convert_lightgbm(estimator, initial_types=inputs, zipmap=False)
    return tools.convert_xgboost(estimator, initial_types=inputs)


def check_predictions(estimator, model, feeds, x, device):
    with onnxgpu.Session(model, device=device) as session:
        runs = {"the device's": session.run(None, feeds), "the reference's": evaluate(model, feeds).outputs.values()}
        assert session.host_nodes == []
    want = [estimator.predict(x), *([estimator.predict_proba(x)] if hasattr(estimator, "predict_proba") else [])]
    for what, outputs in runs.items():
        got = [y.reshape(like.shape) for y, like in zip(outputs, want, strict=False)]
        assert_alike(got, [like.astype(y.dtype) for y, like in zip(got, want, strict=True)], 1e-4, what)


FEW = {"n_estimators": 25, "random_state": 0}
QUIET = FEW | {"verbose": -1, "n_jobs": 1}
ESTIMATORS = [  # its name and parameters, the number of classes, and the share of missing values
    ("sklearn.tree.DecisionTreeClassifier", {"random_state": 0}, 4, 0),
    ("sklearn.ensemble.RandomForestClassifier", FEW, 2, 0),
    ("sklearn.ensemble.ExtraTreesClassifier", FEW, 3, 0),
    ("sklearn.ensemble.RandomForestRegressor", FEW, 0, 0),
    ("sklearn.ensemble.GradientBoostingClassifier", FEW, 2, 0),
    ("sklearn.ensemble.GradientBoostingClassifier", FEW, 3, 0),
    ("sklearn.ensemble.HistGradientBoostingClassifier", {"max_iter": 20}, 2, 0.1),
    ("sklearn.linear_model.LogisticRegression", {}, 2, 0),
    ("sklearn.linear_model.LogisticRegression", {}, 4, 0),
    ("sklearn.linear_model.Ridge", {}, 0, 0),
    ("sklearn.svm.SVC", {"probability": True, "random_state": 0}, 2, 0),
    ("sklearn.svm.SVC", {"probability": True, "random_state": 0, "kernel": "poly"}, 4, 0),
    ("sklearn.svm.SVR", {}, 0, 0),
    ("sklearn.svm.OneClassSVM", {}, 0, 0),
    ("lightgbm.LGBMClassifier", QUIET, 2, 0.1),
    ("lightgbm.LGBMClassifier", QUIET, 3, 0.1),
    ("lightgbm.LGBMRegressor", QUIET, 0, 0.1),
    ("xgboost.XGBClassifier", FEW | {"n_jobs": 1}, 2, 0.1),
    ("xgboost.XGBClassifier", FEW | {"n_jobs": 1}, 3, 0.1),
    ("xgboost.XGBRegressor", FEW | {"n_jobs": 1}, 0, 0.1),
]


@pytest.mark.parametrize(("name", "parameters", "classes", "missing"), ESTIMATORS)
def test_an_estimator(name, parameters, classes, missing, device):
    (x, y), (unseen, _) = data(classes, 400, 0, missing), data(classes, 200, 1, missing)
    y = NAMES[y] if classes > 2 and name.startswith("sklearn") else y
    estimator = made(name, **parameters).fit(x, y, **({"categorical_feature": [0]} if "LGBM" in name else {}))
    check_predictions(estimator, converted(estimator, x), {"X": unseen}, unseen, device)


def test_a_pipeline_over_a_table_of_numbers_and_strings(device):
    x, y = data(3, 400, 0, 0.05)
    table = pytest.importorskip("pandas").DataFrame({"a": x[:, 1], "b": x[:, 3]})
    table["kind"] = NAMES[np.nan_to_num(x[:, 0]).astype(int) % 4]
    steps = [("fill", made("sklearn.impute.SimpleImputer")), ("scale", made("sklearn.preprocessing.StandardScaler"))]
    columns = [
        ("numbers", made("sklearn.pipeline.Pipeline", steps=steps), ["a", "b"]),
        ("one_hot", made("sklearn.preprocessing.OneHotEncoder"), ["kind"]),
        ("ordinal", made("sklearn.preprocessing.OrdinalEncoder"), ["kind"]),
    ]
    steps = [
        ("columns", made("sklearn.compose.ColumnTransformer", transformers=columns)),
        ("model", made("sklearn.linear_model.LogisticRegression")),
    ]
    pipeline = made("sklearn.pipeline.Pipeline", steps=steps).fit(table, NAMES[y])
    feeds = {name: table[[name]].to_numpy() for name in table}
    check_predictions(pipeline, converted(pipeline, table), feeds, table, device)
