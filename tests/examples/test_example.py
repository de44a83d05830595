"""The character LSTM, run as a user runs it, and its reading of text files."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from absl.testing import absltest, parameterized

import harness

EXAMPLES = harness.ROOT / "examples"
_spec = importlib.util.spec_from_file_location("corpus", EXAMPLES / "corpus.py")
corpus = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(corpus)

FRENCH = "Le garçon a déjà mangé près de la fenêtre, où l'été était très chaud à Noël.\n" * 8
RUSSIAN = "Вечером мы долго гуляли по городу и говорили о том, что будет завтра.\n" * 8  # noqa: RUF001
JAPANESE = "今日は天気がとても良いので、友達と一緒に公園へ散歩に行きました。\n" * 8


class FileTestCase(harness.TestCase):
    def write(self, data):
        path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "my text.txt"
        path.write_bytes(data)
        return path


class CorpusTest(FileTestCase):
    @parameterized.named_parameters(
        (encoding, encoding, text)
        for text, encodings in {
            FRENCH: ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"),
            RUSSIAN: ("cp1251", "koi8-r", "utf-16-le"),
            JAPANESE: ("shift-jis", "euc-jp", "iso-2022-jp"),
        }.items()
        for encoding in encodings
    )
    def test_encoding_is_detected(self, encoding, text):
        path = self.write(text.replace("\n", "\r\n").encode(encoding))
        self.assertEqual(corpus.read(path)[0], text)

    def test_english_with_a_few_chinese_characters_is_utf_8(self):
        text = "The quick brown fox jumps over the lazy dog.\n" * 30 + "府佬贺纯"
        self.assertEqual(corpus.read(self.write(text.encode())), (text, "utf_8"))

    @parameterized.parameters("cp1252", "mac-roman")
    def test_named_encoding_is_obeyed(self, name):
        path = self.write(FRENCH.encode(name))
        self.assertEqual(corpus.read(path, name), (FRENCH, name))
        for encoding in "utf-8", "no-such-encoding":
            with self.assertRaisesRegex(corpus.CorpusError, f"my text.txt as {encoding}"):
                corpus.read(path, encoding)

    def test_unreadable_files(self):
        path = self.write(np.random.default_rng(0).bytes(4000))
        for bad, cause in (path, "not look like text"), (path.parent, "directory"):
            with self.assertRaisesRegex(corpus.CorpusError, cause):
                corpus.read(bad)


class TrainingTest(FileTestCase):
    def example(self, *arguments, **environment):
        command = [sys.executable, EXAMPLES / "char_lstm.py", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)

    def losses(self, result):
        self.assertEqual(result.returncode, 0, result.stderr)
        return map(float, re.search(r"loss: ([\d.]+) .*\(([\d.]+) before", result.stdout).groups())

    def test_learns_a_users_file_on_an_ascii_terminal(self):
        path = self.write(RUSSIAN.encode("cp1251"))
        result = self.example(path, "--steps=80", "--hidden=32", PYTHONIOENCODING="ascii")
        after, before = self.losses(result)
        self.assertLess(after, before / 4)
        self.assertRegex(result.stdout, r"(?s)Sample:.*Implementation: lstm.*ms with lax.scan")

    @parameterized.parameters("layer-norm-lstm", "slstm", "reset-first-gru")
    def test_learns_with_a_cell_in_plain_jax(self, cell):
        path = self.write(FRENCH.encode())
        result = self.example(path, f"--cell={cell}", "--steps=80", "--hidden=30", "--length=16")
        after, before = self.losses(result)
        self.assertLess(after, before / 4)
        self.assertRegex(result.stdout, rf"(?s)30 {cell}.*Sample:.*Implementation:.*with lax.scan")

    def test_short_file_gets_one_line(self):
        result = self.example(self.write(b"abc"))
        self.assertEqual(result.returncode, 1)
        self.assertEndsWith(result.stderr, "has 3 characters; it needs 100\n")
        self.assertNotIn("Traceback", result.stderr)

    @harness.needs_gpu
    def test_loss_follows_the_reference(self):
        runs = [self.example("--steps=200", f"--implementation={name}") for name in ("cuda", "jax")]
        (kernels, before), (reference, _) = map(self.losses, runs)
        self.assertLess(kernels, before / 2)
        self.assertAlmostEqual(kernels, reference, delta=0.02)


if __name__ == "__main__":
    absltest.main()
