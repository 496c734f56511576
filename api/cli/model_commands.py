"""The commands about one model: what is in it, whether it runs correctly and how fast, and packing it."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import policyrunner as pr
from policyrunner.cli import options
from policyrunner.cli.output import Answers, note

_import_option = functools.partial(Option, rich_help_panel="Importer")


@options.command()
def inspect_command(
    model: options.Model,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained page.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the imported model as ONNX.")] = None,
    backend: options.Backend = "auto",
    settings: options.NetworkSettings = None,
    outputs: Annotated[
        list[str] | None, _import_option("--output", metavar="NAME", help="Keep only this value. Repeatable.")
    ] = None,
    optimize: Annotated[bool, _import_option(help="Fold constants and free the batch axis.")] = True,
    metadata: Annotated[bool, _import_option(help="Keep the file's metadata.")] = True,
    weights: Annotated[
        str | None, _import_option(metavar="TYPE", help="Store in float32 or float16.")
    ] = None,
    activations: Annotated[
        str | None, _import_option(metavar="TYPE", help="Compute in float32 or float16.")
    ] = None,
    strict: Annotated[bool, _import_option("--strict", help="Make warnings errors.")] = False,
) -> Answers:
    """Show what is in a model: its tensors and their meaning, layers, weights, and who runs what."""
    from policyrunner.policies.errors import Level, ModelError
    from policyrunner.policies.inspection import open_and_inspect
    from policyrunner.policies.inspection.declarations import outside_graph
    from policyrunner.policies.policy import LoadOptions
    from policyrunner.policies.readers.facts import read_network
    from policyrunner.policies.readers.importer import ImportOptions
    from policyrunner.policies.readers.source import read_source
    from policyrunner.policies.support.files import check_output
    from policyrunner.tensors.errors import UsageError

    importing = ImportOptions(outputs or None, metadata, weights, activations)
    source = read_source(model, importing.limits, read_network(options.read_network(settings)))
    targets = [check_output(path, source.files).resolve() for path in (html, save) if path]
    if len(set(targets)) < len(targets):
        raise UsageError(f"{html}: --html and --save name the same file; give each its own")
    policy, found = open_and_inspect(source, LoadOptions(backend, optimize=optimize, importing=importing))
    if html:
        found.to_html(html)
        note(f"wrote {html}")
    serious = [each for each in found.diagnostics if each.level in (Level.ERROR, Level.WARNING)]
    refusal = found.fault or (strict and serious and f"{source.name}: refused under --strict: {serious[0]}")
    if save and policy and not refusal:
        policy.save(save)
        note(f"wrote {save}")
        if left := outside_graph(policy.metadata):
            note(
                f"note: the graph lacks {' and '.join(left)}. policyrunner adds that from the file's "
                "metadata, but other runtimes do not; for them, use `policyrunner pack`"
            )
    yield found
    if refusal:
        raise ModelError(refusal)


@options.command(*options.ENV, *options.AGENT)
def check_command(
    *,
    model: options.Model,
    env: options.Env = None,
    shared: options.Shared,
    write_contract: Annotated[
        Path | None, Option(metavar="FILE", help="Write what was inferred as TOML, to edit.")
    ] = None,
) -> Answers:
    """Say whether a model fits an env, and how it will be driven. Exits with 1 if it does not fit."""
    from policyrunner.policies.support.files import check_output, write_file

    policy = options.read_policy(model, shared)
    inputs = options.input_files(shared, policy)
    source = options.pop_source(policy, env, shared)
    if source and source.robot_facts:
        inputs += source.robot_facts.paths
    if write_contract:
        check_output(write_contract, inputs)
    report = pr.check(policy, source, **shared)
    yield report
    if write_contract:
        write_file(write_contract, report.contract.to_toml(), inputs)
        note(f"wrote {write_contract}" + ("" if report.ok else ", as far as the contract is settled"))
    if not report.ok:
        raise Exit(1)


@options.command("seed", *options.CONTRACT, *options.ENV)
def verify_command(
    *,
    model: options.Model,
    env: options.Env = None,
    reference: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="Observations (obs) with the trainer's actions (action)."),
    ] = None,
    backends: options.Backends = None,
    samples: Annotated[int, Option(metavar="N", min=1, help="How many inputs to compare on.")] = 144,
    tolerance: Annotated[
        float, Option(metavar="X", help="The largest error that passes; relative above 1.")
    ] = 1e-4,
    shared: options.Shared,
) -> Answers:
    """Check every backend against onnxruntime on the untouched file, and against the trainer's actions."""
    found = pr.verify(
        model, env, reference=reference, backends=backends, samples=samples, tolerance=tolerance, **shared
    )
    yield found
    if not found.ok:
        raise Exit(1)


@options.command(*options.ENV, *options.CONTRACT)
def pack_command(
    *,
    model: options.Model,
    output: Annotated[
        Path,
        Option(
            "--out",
            "-o",
            metavar="FILE",
            help="The file to write: NAME.onnx, or NAME.c for C with a header.",
            show_default=False,
        ),
    ],
    env: options.Env = None,
    shared: options.Shared,
    backend: options.Backend = "onnxruntime",
    keep: Annotated[
        list[str] | None, Option(metavar="OUTPUT", help="An output of the model to give as well. Repeatable.")
    ] = None,
) -> Answers:
    """Write the whole policy as one ONNX file, or as C: raw observations in, final actions out."""
    policy = options.read_policy(model, shared := shared | {"backend": backend})
    source = options.pop_source(policy, env, shared)
    yield pr.pack(policy, source, output, keep=keep or (), **shared)


@options.command()
def bench_command(
    model: options.Model,
    backends: options.Backends = None,
    batches: Annotated[
        list[int] | None,
        Option("--batch", min=1, metavar="N", help="A batch size. Repeatable.", show_default="1, 16 and 256"),
    ] = None,
    threads: Annotated[
        int, Option(metavar="N", min=1, max=1024, help="Threads that a backend may use for one call.")
    ] = 1,
    seconds: Annotated[
        float, Option(metavar="X", help="How long to time each backend at each batch size.")
    ] = 0.3,
    settings: options.NetworkSettings = None,
) -> Answers:
    """Time a model on each backend and at each batch size: median, 99th percentile and throughput."""
    from policyrunner.evaluation.bench import bench

    yield bench(model, backends, batches or (1, 16, 256), threads, seconds, options.read_network(settings))
