import os
from pathlib import Path

from gluon_noisy._files import replacing


def test_a_file_reaches_the_disk_before_its_name_does_and_the_name_after(tmp_path, monkeypatch):
    """Otherwise a power cut could leave an empty file in place of the old one."""
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *names: events.append("move") or replace(*names))
    targets = [tmp_path / "a", tmp_path / "b"]
    with replacing(*map(str, targets)) as drafts:
        for draft in drafts:
            Path(draft).write_text("new")
    assert events == [*(x.stat().st_ino for x in targets), "move", "move", tmp_path.stat().st_ino]
