"""echodraft verify"""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from echodraft.cli import options as o
from echodraft.cli.output import print_json, print_table
from echodraft.errors import EchodraftError
from echodraft.files import check_writable
from echodraft.progress import logger, progress


def verify(
    engine: o.OneAtATime,
    params: o.Measured,
    files: o.Prompts = None,
    save: Annotated[Path | None, Option(help="Save the prompts, settings and outputs as a reference.")] = None,
    check: Annotated[Path | None, Option(help="Run a reference's prompts with its settings, and compare.")] = None,
    limit: o.Limit = None,
    as_json: o.Json = False,
) -> None:
    """Run prompts plain and drafted, and fail on any difference that rounding does not explain."""

    from echodraft.backends.kernels import ARITHMETIC
    from echodraft.measure.reference import Case, Reference
    from echodraft.measure.subjects import check_prompts
    from echodraft.measure.verify import Verifier, describe_difference
    from echodraft.measure.workloads import Sample, load_samples

    reference = Reference.load(check) if check else None
    if reference:
        samples = [Sample(case.place, "", case.prompt, None, case.prediction, case.options) for case in reference.cases]
        if files and [sample.prompt for sample in load_samples(files, limit)] != [sample.prompt for sample in samples]:
            raise EchodraftError(f"{check} was saved from other prompts. Leave out -f to run its own.")
        params, engine = reference.request_params(), reference.engine_config(engine)
    else:
        samples = load_samples(files, limit)
    if save:
        check_writable(save)
    asked = o.promptless(params)
    with o.running(engine, saves=False) as runtime:
        if reference and reference.tokenizer != runtime.tokenizer.fingerprint:
            raise EchodraftError(f"{check} was saved with another tokenizer. Give the same model with -m.")
        check_prompts(runtime, asked, samples)
        verifier, results = Verifier(runtime, asked, runtime.opened.exact), []
        with progress(f"Verifying {len(samples)} prompts", len(samples)) as advance:
            for index, sample in enumerate(samples):
                results.append(result := verifier.check(sample))
                if reference:
                    result["change"] = describe_difference(runtime, reference.cases[index].tokens, result["tokens"])
                    result["excuse"] = result["change"] and reference.excuse(reference.cases[index], engine)
                advance(1)
        opened, fingerprint = runtime.opened, runtime.tokenizer.fingerprint

    if excuses := [result["excuse"] for result in results if result.get("excuse")]:
        logger.warning(f"{len(excuses)} of the outputs are not those in {check}, but {excuses[0]}. Save it again.")
    report = {
        "prompts": len(results),
        "same": sum(result["same"] for result in results),
        "unexplained": sum(not result["sound"] for result in results),
        "changed_from_reference": sum(bool(result["change"]) for result in results) - len(excuses)
        if reference
        else None,
        "excused": len(excuses),
        "accepted": sum(result["accepted"] for result in results),
        **opened.report(),
    }
    report["passed"] = not report["unexplained"] and not report["changed_from_reference"]
    if as_json:
        print_json(report | {"results": results})
    else:
        _print(report, results)
    if not report["passed"]:
        if save:
            logger.info(f"{save} was not written, since the check failed.")
        raise Exit(1)
    if save:
        cases = [
            Case(
                place=sample.place,
                prompt=sample.prompt,
                prediction=sample.prediction,
                tokens=result["tokens"],
                options=dict(sample.options),
            )
            for sample, result in zip(samples, results, strict=True)
        ]
        settings = {"exact": engine.exact, **params.model_dump(include={"max_tokens", "temperature", "seed"})}
        rounding = {
            "kernels": "auto" if opened.own_kernels else "stock",
            "arithmetic": ARITHMETIC,
            "cache_type_k": engine.cache_type_k,
            "cache_type_v": engine.cache_type_v,
        }
        Reference.model_validate({"tokenizer": fingerprint, "cases": cases, **settings, **rounding}).save(save)


def _print(report: dict[str, Any], results: list[dict[str, Any]]) -> None:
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
    print("Passed." if report["passed"] else "FAILED.")
