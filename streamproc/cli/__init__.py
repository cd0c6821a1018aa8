"""The `streamproc` command. Each subcommand is imported only when it runs, so that start-up stays fast."""

import gc
import sys
from importlib import import_module
from typing import Any

import click

from streamproc.errors import UserError

# By command name: the module of this package that defines the command, and its summary for --help.
COMMANDS = {
    "demo": ("demo", "Watch clusters follow points that come and go. Needs no broker."),
    "cluster": ("cluster", "Cluster the points in a file. Needs no broker."),
    "assign": ("assign", "Label a file's rows from a saved or the latest clustering."),
    "drift": ("drift", "Measure what a retraining would gain, and find new clusters."),
    "init": ("init", "Write streamproc.toml for a new stream."),
    "worker": ("stream_commands", "Keep the stream's sketch and publish its clusterings."),
    "produce": ("stream_commands", "Send a file's rows to the stream."),
    "query": ("stream_commands", "Ask for a clustering of every event written so far."),
    "tail": ("stream_commands", "Print clusterings as they are published."),
    "status": ("admin_commands", "Show the shards' owners, lag, checkpoints and rejects."),
    "export": ("admin_commands", "Write the stream's sketch or coreset to a file."),
    "import": ("backup_commands", "Start the stream from a sketch, or from a snapshot of a table."),
    "backup": ("backup_commands", "Write the stream's whole state to a file, while workers run."),
    "restore": ("backup_commands", "Continue the stream from a backup, on this or another cluster."),
    "reshard": ("admin_commands", "Change the number of shards, with no replay."),
    "schema": ("stream_commands", "Print the JSON Schema of a kind of record."),
}


class _PandasImportBlocker:
    """Arrow imports pandas, if it is installed, to test whether values are data frames. No command uses any."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the streamproc command does not load pandas", name=name)


class LazyGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the program's entry point. Only there is it safe to change the interpreter's global state."""
        sys.meta_path.insert(0, _PandasImportBlocker())
        # Imports allocate many objects and create no garbage, and a collection at exit is unnecessary.
        gc.set_threshold(50_000)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            gc.freeze()

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"{__name__}.{COMMANDS[cmd_name][0]}")).values()
        return next(each for each in members if isinstance(each, click.Command) and each.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="streamproc")
def main() -> None:
    """Live k-median and k-means clustering of streams whose points are inserted and deleted."""
