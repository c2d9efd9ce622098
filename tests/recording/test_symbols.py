import pytest
from madeup import Job

from tfleak.bundle.redaction import Redactor
from tfleak.recording import events as e
from tfleak.resolve.symbols import readable


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (b"malloc", "malloc"),
        (b"_Znwm", "operator new"),
        (b"_ZN10tensorflow5GraphC2EPKNS_19OpRegistryInterfaceE.cold", "tensorflow::Graph::Graph"),
        (b"_ZNSt6vectorIiSaIiEE9push_backEOi", "std::vector<>::push_back"),
        (b"_ZN3xla12_GLOBAL__N_14EmitEv", "xla::{anonymous}::Emit"),
        (b"_ZNO3xla5Shape4takeEv", "xla::Shape::take"),
        (b"_Z4makeIiEPT_v", "make<>"),
        (b"", ""),
    ],
)
def test_a_function_is_named_without_its_types(symbol, name):
    assert readable(symbol) == name


def test_a_native_library_of_the_users_own_and_its_functions_are_not_named():
    job = Job()
    own, public = "/opt/acme/libpricing.so", "/opt/acme/site-packages/tensorflow/libtensorflow.so"
    job.events += [e.Symbol(own, 1, "acme::Margin"), e.Symbol(public, 1, "tensorflow::Graph")]
    symbols = Redactor({}).recording(job.recording()).all(e.Symbol)
    assert [(symbol.library, symbol.name) for symbol in symbols] == [
        ("<library-1>", "<function-1>"),
        ("/site-packages/tensorflow/libtensorflow.so", "tensorflow::Graph"),
    ]
