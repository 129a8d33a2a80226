"""`cudnndiag hunt`."""

from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import output
from cudnndiag.core.kinds import IN_SUITES, WITH_COMMANDS
from cudnndiag.core.quoting import shell_line
from cudnndiag.ops.registry import syntax_named

if TYPE_CHECKING:
    from cudnndiag.render.report import Report

_SYNTAXES = {name: syntax_named(name) for name in WITH_COMMANDS}
# Where two operations have a flag of one name, the first one's help is shown.
_OPTIONS = {
    name: syntax.options[name]
    for syntax in reversed(_SYNTAXES.values())
    for name in (*syntax.of_a_shape, *syntax.of_any_shape)
}


def _write_suite(report: "Report", flags: shared.Flags) -> int:
    """Returns an exit code, which is 0 unless it cannot be written."""
    from cudnndiag.commands.emitted_suites import suite_of_failures
    from cudnndiag.ops.suite_files import suite_text

    layers = suite_of_failures(report)
    if not layers:
        if flags["emit_suite"]:
            report.notices.append(f"Nothing failed, so {flags['emit_suite']} was not written.")
        return 0
    path = flags["emit_suite"] or output.free_name("cudnndiag-hunt", ".toml", flags)
    notice = f"The failures are in {path}, which `cudnndiag check` runs."
    return output.write_beside(report, path, suite_text(layers), notice)


def _command(suite: str | None, options: shared.Flags, flags: shared.Flags) -> str:
    from cudnndiag.core.quoting import shell_path
    from cudnndiag.core.settings import words_of

    words = [*map(shell_path, filter(None, [suite])), f"--budget {flags['budget']:g} --seed {flags['seed']}"]
    words += [f"--{name} {flags[name]}" for name in ("cases", "jobs") if flags[name]]
    if flags["operation"] != WITH_COMMANDS[0]:
        words.append(f"--operation {flags['operation']}")
    for name, given in options.items():
        values = given if isinstance(given, tuple) else [given]
        words += [f"--{name}" if value is True else f"--{name} {shell_line([value])}" for value in values]
    return " ".join(["cudnndiag hunt", *words, *words_of(shared.all_settings(flags))])


@click.command("hunt", short_help="Search for layers that cuDNN gets wrong.")
@click.argument("suite", required=False, type=shared.FILE)
@click.option("--budget", type=shared.Seconds(), default=60.0, help="The time to search and shrink. Default: 60.")
@click.option("--seed", type=int, default=0, help="Chooses the cases. Default: 0.")
@click.option(
    "--cases", type=click.IntRange(min=1), metavar="N", help="Stop after this many, to repeat a hunt exactly."
)
@click.option("--jobs", type=click.IntRange(1, 64), metavar="N", help="Workers on the GPU. Default: up to 8.")
@click.option("--emit-suite", type=shared.FILE, help="Where the failures go. Default: cudnndiag-hunt.toml.")
@click.option(
    "--operation", type=click.Choice(IN_SUITES), default=WITH_COMMANDS[0], help="What to search. Default: conv."
)
@shared.describing(_OPTIONS)
@shared.machine(target=False)
@shared.save_errata
@shared.report
def command(suite: str | None, **flags: Any) -> int:
    """Run every algorithm and engine on random layers, verify them, and shrink what goes wrong.

    With --shape or a SUITE it stays near those layers. Without, --dtype, --compute, --layout, --pass and --api
    hold for every case. --operation graph draws fused products, norms, and paged, ragged and fp8 attention.
    It needs a GPU.

    \b
    Examples:
      cudnndiag hunt --budget 120
      cudnndiag hunt --shape 8,128,28,28 --stride 2 --dtype bf16
    """
    from cudnndiag.commands.hunt import hunt
    from cudnndiag.core.options import read_options
    from cudnndiag.ops.suite_files import case_files_of, read_suite

    output.check_destinations(flags, chain([suite], case_files_of(suite)))
    options, settings = shared.described(flags, _OPTIONS), shared.one_setting(flags)
    syntax = _SYNTAXES.get(flags["operation"])
    if syntax is None and (suite or options):
        raise click.UsageError("--operation graph draws its own graphs, so it takes no suite and no flags of a layer.")
    read_options(options, syntax.options if syntax else {})
    if suite and options:
        raise click.UsageError("Give either a suite or flags that describe a layer.")
    near: list[Any] = [problem for layer in read_suite(suite).layers for problem in layer.problems] if suite else []
    near = [problem for problem in near if problem.kind in WITH_COMMANDS]
    if suite and not near:
        raise click.UsageError("hunt changes the sizes of convolutions and attentions, and this suite has neither.")
    near += syntax.describe(options) if syntax and options.keys() & set(syntax.of_a_shape) else []
    limits = {"jobs": flags["jobs"], "most_cases": flags["cases"], "kind": flags["operation"]}
    report = output.guarded(partial(hunt, settings, flags["budget"], flags["seed"], near, options, **limits))
    report.command = _command(suite, options, flags)
    unsaved = _write_suite(report, flags)
    code = output.deliver(report, flags)
    return unsaved or code
