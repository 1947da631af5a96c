import re

import skprobe
from skprobe.calibrators.catalogue import METHODS, make_calibrator
from tests.manual.pages import read


def test_the_table_gives_each_methods_estimator_from_the_simplest():
    rows = dict(re.findall(r'^\| `"([\w ]+)"` \| `(.+)` \|$', read("docs/advice.md"), re.MULTILINE))
    assert list(rows) == sorted(METHODS, key=lambda name: METHODS[name].complexity)
    public = {name: getattr(skprobe, name) for name in skprobe.__all__}
    for name, code in rows.items():
        assert repr(eval(code, public)) == repr(make_calibrator(name))
