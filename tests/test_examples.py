import subprocess
import sys

from tests.pumps import EXAMPLES, NEW_PUMPS, PUMPS, TICKETS


def test_example_tables_match_generator_output(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "generate.py", tmp_path], check=True)
    for path in (PUMPS, NEW_PUMPS, TICKETS):
        assert (tmp_path / path.name).read_text() == path.read_text()
