"""echodraft verify"""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger, progress
from echodraft.util.writing import check_writable

_FAILED, _CHANGED_BY_RELEASE = 1, 4  # exit statuses


def verify(
    engine: o.OneAtATime,
    params: o.Measured,
    files: o.Prompts = None,
    save: Annotated[Path | None, Option(help="Save the prompts, settings and outputs as a reference.")] = None,
    check: Annotated[Path | None, Option(help="Run a reference's prompts with its settings, and compare.")] = None,
    limit: o.Limit = None,
    as_json: o.Json = False,
) -> None:
    """Run prompts plain and drafted, and fail on any difference that rounding does not explain.

    With --check, the status is 4 if outputs differ from the reference and this release's arithmetic explains it.
    """
    from echodraft.backends.llama.kernels import ARITHMETIC
    from echodraft.tools.inputs.prompt_files import load_samples
    from echodraft.tools.inputs.samples import Sample, check_has_output, check_prompts
    from echodraft.tools.measure.reference import Case, Reference
    from echodraft.tools.measure.verify import Verifier, describe_change

    reference = Reference.load(check) if check else None
    if reference:
        samples = [Sample(case.place, "", case.prompt, None, case.prediction, case.options) for case in reference.cases]
        if files and [sample.prompt for sample in load_samples(files, limit)] != [sample.prompt for sample in samples]:
            raise EchodraftError(f"{check} was saved from other prompts. Leave out -f to run its own.")
        params = reference.request_params()
        engine = reference.engine_config(engine)
    else:
        samples = load_samples(files, limit)
    if save:
        check_writable(save)
    base_request = o.promptless(params)
    check_has_output(base_request)
    with o.running(engine, saves=False) as runtime:
        if reference and reference.tokenizer != runtime.tokenizer.fingerprint:
            raise EchodraftError(f"{check} was saved with another tokenizer. Give the same model with -m.")
        check_prompts(runtime, base_request, samples)
        verifier = Verifier(runtime, base_request, runtime.info.exact)
        results = []
        with progress(f"Verifying {len(samples)} prompts", len(samples)) as advance:
            for index, sample in enumerate(samples):
                result = verifier.check(sample)
                if reference:
                    case = reference.cases[index]
                    result["change"] = describe_change(runtime, case.tokens, result["tokens"])
                    result["excuse"] = reference.excuse(case, engine) if result["change"] else None
                results.append(result)
                advance(1)
        opened = runtime.info
        fingerprint = runtime.tokenizer.fingerprint

    changed = sum(bool(result.get("change")) for result in results)
    excused = sum(bool(result.get("excuse")) for result in results)
    unexplained = sum(not result["sound"] for result in results)
    failed = unexplained > 0 or changed > excused
    report = {
        "prompts": len(results),
        "same": sum(result["same"] for result in results),
        "unexplained": unexplained,
        "changed_from_reference": changed if reference else None,
        "excused": excused,
        "accepted": sum(result["accepted"] for result in results),
        **opened.report(),
        "passed": not failed and not changed,
    }
    if as_json:
        print_json(report | {"results": results})
    else:
        _print(report, results, failed=failed)
    if failed:
        if save:
            logger.info(f"{save} was not written, since the check failed.")
        raise Exit(_FAILED)
    if save:
        # An older format implies its own order of samplers, which today's must spell out.
        order = params.model_dump(include={"samplers"}, exclude_unset=True)
        cases = [
            Case(
                place=sample.place,
                prompt=sample.prompt,
                prediction=sample.prediction,
                tokens=result["tokens"],
                options={**order, **sample.options},
            )
            for sample, result in zip(samples, results, strict=True)
        ]
        settings = {"exact": bool(engine.exact), **params.model_dump(include={"max_tokens", "temperature", "seed"})}
        rounding = {
            "kernels": "auto" if opened.own_kernels else "stock",
            "arithmetic": ARITHMETIC,
            "cache_type_k": engine.cache_type_k,
            "cache_type_v": engine.cache_type_v,
            "flash_attn": engine.flash_attn,
        }
        Reference.model_validate({"tokenizer": fingerprint, "cases": cases, **settings, **rounding}).save(save)
    if changed:
        raise Exit(_CHANGED_BY_RELEASE)


def _print(report: dict[str, Any], results: list[dict[str, Any]], *, failed: bool) -> None:
    def where(difference: dict[str, Any] | None) -> list[str]:
        if not difference:
            return ["-"] * 3
        return [str(difference["position"]), repr(difference["expected"]["text"]), repr(difference["found"]["text"])]

    rows = [
        [
            result["place"],
            *where(result["difference"]),
            f"{result['difference']['margin']:.3f}" if result["difference"] else "-",
            f"{result['logit_drift']:.3f}",
            "rounding" if result["sound"] else "NOT ROUNDING",
        ]
        for result in results
        if not (result["same"] and result["sound"])
    ]
    if rows:
        print_table("Differences", ("prompt", "position", "plain", "drafted", "margin", "logit drift", "cause"), rows)
    if changes := [[result["place"], *where(result["change"])] for result in results if result.get("change")]:
        print_table("Changes from the reference", ("prompt", "position", "reference", "now"), changes)
    print(f"{report['same']} of {report['prompts']} are the same, with {report['accepted']:,} drafted tokens accepted.")
    print(f"Kernels: {report['kernels']}.")
    changed = report["changed_from_reference"]
    if changed is not None:
        print(f"{changed} of {report['prompts']} outputs changed from the reference.")
    if report["passed"]:
        print("Passed.")
    elif failed:
        print("FAILED.")
    else:
        excuse = next(result["excuse"] for result in results if result["excuse"])
        print(f"CHANGED: {excuse}. If the new outputs are good, save the reference again.")
