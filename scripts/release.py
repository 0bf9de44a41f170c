"""Makes a release in one commit, and opens the next migration in another: `make release`."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import click

from pgweir.schema.scripts import MIGRATIONS, latest_version
from scripts.build_migration import MIGRATION, ROOT, SQL, migration_text

RELEASES = MIGRATIONS / "sql" / "released.json"
_DJANGO = ROOT / "pylib" / "pgweir" / "contrib" / "django" / "migrations"
_DJANGO_STEP = """from django.db import migrations

from pgweir.contrib.django.operations import InstallWeir


class Migration(migrations.Migration):
    dependencies = (("pgweir", "{last}"),)
    operations = (InstallWeir(),)
"""


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def unpack_release(commit: str, folder: Path) -> Path:
    """Takes a released package from git, and returns the folder to import it from."""
    command = ["git", "archive", commit, "pylib", "migrations", "sql"]
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder / "pylib"


def _commit(subject: str) -> None:
    _git("add", "--all")
    _git("commit", "--quiet", f"--message={subject}")


def _replace(path: Path, pattern: str, new: str) -> None:
    text, count = re.subn(pattern, new, path.read_text(encoding="utf-8"), count=1, flags=re.M)
    if not count:
        raise click.ClickException(f"{path.name} has no line like {pattern}")
    path.write_text(text, encoding="utf-8")


def _name_the_release(version: str) -> None:
    _replace(ROOT / "CHANGELOG.md", r"^## Unreleased", f"## {version}")
    _replace(ROOT / "pyproject.toml", r'^version = ".*"', f'version = "{version}"')


def _freeze_migration(version: str) -> None:
    release = {
        "format": latest_version(),
        "version": version,
        "commit": _git("rev-parse", "HEAD"),
        "sha256": hashlib.sha256(MIGRATION.read_bytes()).hexdigest(),
    }
    RELEASES.write_text(json.dumps([*json.loads(RELEASES.read_text()), release], indent=2) + "\n")


def _open_migration(number: int) -> None:
    name = f"pgweir_{number:04}_upgrade"
    (MIGRATIONS / "sql" / f"{name}.sql").touch()
    step = MIGRATIONS / f"{name}.py"
    step.write_bytes((MIGRATIONS / f"{MIGRATION.stem}.py").read_bytes())
    _replace(step, r"version \d+", f"version {number}")
    _replace(step, r"apply_step, \d+", f"apply_step, {number}")
    _replace(step, r'"pgweir_\w+"', f'"{MIGRATION.stem}"')

    _replace(SQL / "core" / "schemas.sql", r"^return \d+;", f"return {number};")
    for part in (SQL / "upgrade").iterdir():
        if part.stem in ("before", "after"):  # these keep their opening comments
            part.write_text(part.read_text().partition("\n\n")[0].rstrip() + "\n")
        else:
            part.unlink()

    last = max(_DJANGO.glob("0*.py")).stem
    django_step = _DJANGO / f"{int(last[:4]) + 1:04}_schema_version_{number}.py"
    django_step.write_text(_DJANGO_STEP.format(last=last))


def _name_the_next(version: str, number: int) -> None:
    major, minor, _ = version.split(".")
    _replace(ROOT / "CHANGELOG.md", r"^## ", f"## Unreleased (schema version {number})\n\n## ")
    _replace(
        ROOT / "pyproject.toml", r"^version = .*", f'version = "{major}.{int(minor) + 1}.0.dev0"'
    )


@click.command()
@click.argument("version")
def main(version: str) -> None:
    """Release the last commit as VERSION, such as 0.3.0, and open the next schema version."""
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise click.BadParameter("it must have three numbers, such as 0.3.0", param_hint="VERSION")
    if any(release["version"] == version for release in json.loads(RELEASES.read_text())):
        raise click.ClickException(f"{version} is released already")
    if _git("status", "--porcelain") or MIGRATION.read_text() != migration_text():
        raise click.ClickException("run `make generated`, and commit everything first")

    _name_the_release(version)
    _commit(f"Release {version}")
    _git("tag", f"v{version}")

    number = latest_version() + 1
    _freeze_migration(version)
    _open_migration(number)
    _name_the_next(version, number)
    for script in ("scripts.build_migration", "scripts.build_citus"):  # Both have the number.
        subprocess.run([sys.executable, "-m", script], cwd=ROOT, check=True)
    _commit(f"Open schema version {number}")
    click.echo(f"Released {version} as tag v{version}. Schema version {number} is open.")


if __name__ == "__main__":
    main()
