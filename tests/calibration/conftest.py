import pytest

from tests.support.outlier_models import build_outlier_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("llama")
    build_outlier_model().save_pretrained(model_directory)
    return model_directory
