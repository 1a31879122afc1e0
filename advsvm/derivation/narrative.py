"""The words around the formulas: the six sections of a derivation."""

from collections.abc import Sequence

from advsvm.derivation import algebra as al
from advsvm.derivation.document import (
    Block,
    Line,
    Section,
    Sentence,
    formula,
    formulas,
    joined,
    listed,
    paragraph,
)
from advsvm.derivation.dual import Dual
from advsvm.derivation.events import spelled_out
from advsvm.derivation.expression import Expr, Index, Symbol, named
from advsvm.derivation.functions import expectation
from advsvm.derivation.lift import Step
from advsvm.derivation.linearity import is_affine
from advsvm.derivation.plan import Plan
from advsvm.derivation.programs import Program
from advsvm.derivation.relations import relate
from advsvm.derivation.statement import Statement, mean_over_rows
from advsvm.derivation.verdict import Reason
from advsvm.derivation.writing import visible


def sections(plan: Plan, dual: Dual, primal: Program, reasons: list[Reason]) -> list[Section]:
    parts = [
        Section("The adversary's problem", _problem(plan.statement)),
        Section("The semi-infinite dual", _semi_infinite(plan, dual)),
        Section("Making it finite", _steps(plan, dual)),
        Section("The dual", _final_dual(plan, dual)),
        Section("The primal", _primal(plan, primal)),
        Section("Exactness", [_exactness(plan, reasons)]),
    ]
    _define_unit_vectors(parts)
    return parts


def _define_unit_vectors(parts: list[Section]) -> None:
    """Add a sentence after the first paragraph or display that shows one."""
    for section in parts:
        for position, block in enumerate(section.blocks):
            shown = (expr for whole in formulas(block) for expr in visible(whole))
            if unit := next((expr for expr in shown if expr.kind == "unit"), None):
                words = "Here {} is the unit vector with a 1 in entry {}, counting from 0."
                definition = Sentence(words, unit, al.number(unit.op.setting))
                section.blocks.insert(position + 1, definition)
                return


def _letter(index: Index) -> Expr:
    return named(Symbol(index.name))


def _labelled(label: str, lines: list[Line]) -> list[Line]:
    return [line._replace(label=label * (n == 0)) for n, line in enumerate(lines)]


def _quantified(constraints: Sequence[Expr]) -> list[Line]:
    """A line for each, but one for all that only give an unknown its sign."""
    signs = [c for c in constraints if c.args[0].symbol and c.args[1].zero]
    lines = [Line(c, every=c.indices) for c in constraints if c not in signs]
    return lines + ([Line(joined(signs), every=joined(signs).indices)] if signs else [])


def _program(program: Program, unknowns: list[Expr]) -> list[Line]:
    return [
        Line(program.objective, "maximise" if program.maximise else "minimise"),
        Line(joined([*unknowns, *map(named, program.unknowns)]), "over"),
        *_labelled("subject to", _quantified(program.constraints)),
    ]


# ---- 1. The problem ----


def _problem(statement: Statement) -> list[Block]:
    notation, loss, xbar = statement.notation, statement.loss, statement.notation.xbar
    name = named(Symbol(notation.names.of("loss", "ell"), (), notation.rows))
    value = formula("#0(#1)", "#0(#1)", name, xbar)
    if notation.rows:
        words = "For each row {}, the adversary replaces {} by a random point {}, and solves"
        opening = Sentence(words, _letter(notation.rows[0]), notation.x, xbar)
    else:
        words = "The adversary replaces {} by a random point {}, and solves"
        opening = Sentence(words, notation.x, xbar)

    constraints = []
    for number, typed in statement.typed.items():
        c, written = statement.problem.constraints[number - 1], spelled_out(typed)
        if not c.moments:
            written = formula("#0   almost surely", r"#0 \quad\text{almost surely}", written)
        constraints.append(Line(written, every=() if c.pooled else notation.rows, tag=str(number)))
    objective = mean_over_rows(expectation(value), notation)
    display = [Line(objective, "maximise"), *_labelled("subject to", constraints)]

    piece = al.add(*(al.dot(term.coefficient, term.feature) for term in loss.terms))
    for index in loss.indices:
        piece = formula("max_#0 (#1)", r"\max_{#0}\, (#1)", _letter(index), piece)
    forms = [value, loss.typed, piece] if loss.typed and loss.typed != piece else [value, piece]
    definition = [Line(joined(forms, " = ", " = "), "where")]
    legend = {sentence.written("text"): sentence for sentence in notation.legend}
    notes = [*loss.notes, *_training(statement), *legend.values()]
    if any(moment.pooled for moment in statement.moments):
        pooled = expectation(formula("·", r"\cdot"), pooled=True)
        notes.append(Sentence("{} also averages over the rows.", pooled))
    return [opening, display + definition, *([paragraph(*notes)] if notes else [])]


def _training(statement: Statement) -> list[Sentence]:
    if not (decisions := statement.loss.decisions):
        return []
    theta, equations = decisions.vector, []
    for term in statement.loss.terms:
        if term.gradient:
            change = decisions.image(term.gradient)
            equations.append(
                formula("#0 = #1", "#0 = #1", term.coefficient, al.add(term.fixed, change))
            )
    words = (
        "Training minimises this worst case over {}, the entries of {}. The pieces are affine in "
        "it: {}."
    )
    sentences = [Sentence(words, theta, listed(decisions.variables), listed(equations))]
    return sentences + [
        Sentence("Its signs and bounds say that {}.", limit) for limit in decisions.constraints
    ]


# ---- 2. The semi-infinite dual ----


def _semi_infinite(plan: Plan, dual: Dual) -> list[Block]:
    statement, point = plan.statement, plan.statement.point
    sentences = []
    if not statement.centre.zero:
        move = relate(point, "==", al.minus(statement.notation.xbar, statement.centre))
        sentences.append(Sentence("Write {}.", move))
    for number in plan.relaxed:
        sentences.append(Sentence(f"Relax ({number}) to an inequality."))
    prices = [Sentence(f"{{}} for ({number})", one) for number, one in dual.multipliers.items()]
    prices.append(Sentence("{} for the total mass", dual.level))
    sentences.append(
        Sentence("Take the multiplier" + "s" * (len(prices) > 1) + " {}.", listed(prices))
    )
    blocks: list[Block] = []
    if dual.outer_steps:
        blocks, sentences = [paragraph(*sentences), *_shown(dual.outer_steps)], []

    sentences.append(
        Sentence(
            "A combination of the moments that lies above the loss on the support has an "
            "expectation that the constraints bound. The best such bound is"
        )
    )
    if len(plan.blocks) > 1:
        words = "Cut the support into cells, on each of which every event and kink is decided."
        sentences.insert(-1, Sentence(words))
    majorants = []
    for number, (block, majorant) in enumerate(zip(plan.blocks, dual.majorants), 1):
        indices = statement.notation.rows + statement.loss.indices + block.cell.indices
        tag = f"cell {number}" if block.label else ""
        every = indices if block.cell.point else (*indices, Index(point.symbols[0].name, 0, 0))
        majorants.append(Line(majorant, every=every, tag=tag))
        if block.cell.conditions:
            conditions = joined(block.cell.conditions)
            majorants.append(Line(formula("    with #0", r"\qquad\text{with } #0", conditions)))
    constraints = _labelled("subject to", majorants + _quantified(dual.limits))
    blocks += [paragraph(*sentences), [Line(dual.program.objective, "minimise"), *constraints]]
    return blocks + _cell_notes(plan)


def _cell_notes(plan: Plan) -> list[Block]:
    for block in plan.blocks:
        if block.cell.point:
            return [Sentence("Here {} runs over the points of the support.", block.cell.point)]
        if block.cell.indices:
            index = block.cell.indices[0]
            unit = named(Symbol(plan.statement.notation.names.of("unit", "e"), (), (index,)))
            return [Sentence("Here {} runs over the unit vectors.", unit)]
    return []


# ---- 3. The steps ----


def _shown(steps: list[Step]) -> list[Block]:
    first: dict[object, Step] = {}
    for step in steps:
        first.setdefault((step.title, step.key), step)
    blocks: list[Block] = []
    for step in first.values():
        blocks += [
            Sentence("{} {}", Sentence(step.title + ".", emphasis=True), step.words),
            step.lines,
        ]
    return blocks


def _steps(plan: Plan, dual: Dual) -> list[Block]:
    if not dual.steps:
        return [Sentence("The inequality is the same at all points of a cell, so it is finite.")]
    blocks = _shown(dual.steps)
    if any(block.cell.implied for block in plan.blocks):
        blocks.insert(0, Sentence("The product of two conditions is taken as a further condition."))
    if len(plan.blocks) > 1:
        words = "Each cell has its own unknowns, with its number above. Each step is shown once."
        blocks.insert(0, Sentence(words))
    return blocks


# ---- 4. The dual ----


def _final_dual(plan: Plan, dual: Dual) -> list[Block]:
    decisions = plan.statement.loss.decisions
    display = _program(dual.program, [decisions.vector] if decisions else [])
    return [Sentence("These steps give the finite program"), display, *_enclosing_ball(plan, dual)]


def _enclosing_ball(plan: Plan, dual: Dual) -> list[Block]:
    """The reading of a dual whose only limit on a multiplier is ``‖slope - centre‖ <= radius``."""
    statement = plan.statement
    if len(plan.moments) != 2 or statement.support or not statement.problem.loss.is_max_affine:
        return []
    mean, length = sorted(plan.moments, key=lambda moment: not is_affine(moment.excess))
    size = length.left.args[0] if length.left.kind == "E" else length.left
    unbiased = mean.relation == "==" and mean.excess == expectation(statement.point)
    if not unbiased or size.kind not in ("abs", "norm") or size.args != (statement.point,):
        return []
    if size.shape or length.pooled or not statement.loss.indices:
        return []
    words = (
        "So the least {} is the radius of the smallest enclosing ball of the slopes {} in the "
        "dual norm, and {} is its centre. The least {} is the loss at {}."
    )
    radius, centre = dual.multipliers[length.number], dual.multipliers[mean.number]
    slopes = statement.loss.terms[0].coefficient
    return [Sentence(words, radius, slopes, centre, dual.level, statement.centre)]


# ---- 5. The primal ----


def _primal(plan: Plan, primal: Program) -> list[Block]:
    statement = plan.statement
    lifts = list({type(block.lift): block.lift for block in reversed(plan.blocks)}.values())[::-1]
    parts = ["piece of the loss"] * bool(statement.loss.indices) + ["cell"] * (len(plan.blocks) > 1)
    opening = (
        f"Split the distribution into a part for each {' and '.join(parts)}: " if parts else ""
    )
    meanings = Sentence("; ".join(["{}"] * len(lifts)), *(lift.meaning() for lift in lifts))
    sentences = [Sentence((opening or "Here ") + "{}.", meanings)]
    if statement.loss.decisions:
        words = "The adversary plays first, so it must leave {} nothing to gain."
        sentences.append(Sentence(words, statement.loss.decisions.vector))
    sentences.append(Sentence("The problem becomes"))

    curved = any(block.cell.curved for block in plan.blocks)
    atoms = [lift.atoms(statement.centre, curved) for lift in lifts]
    reading = [Sentence("Atoms.", emphasis=True), *atoms]
    if not plan.blocks[0].cell.point:
        words = (
            "A part with no mass but other moments stands for a limit, in which ever less mass "
            "goes ever further. A quotient by zero means that limit, in both programs."
        )
        reading.append(Sentence(words))
    return [paragraph(*sentences), _program(primal, []), paragraph(*reading)]


# ---- 6. Exactness ----


def _exactness(plan: Plan, reasons: list[Reason]) -> Sentence:
    if not all(reason.exact for reason in reasons):
        opening = (
            "This is a relaxation: its value is an upper bound on the worst case, and may be loose."
        )
        return paragraph(Sentence(opening), *(r.words for r in reasons if not r.exact))
    provisos = "the constraints can be met strictly (Slater's condition)"
    if len(plan.blocks) > 1 and plan.statement.point.shape:
        provisos += ", also within each cell that is cut out by an open event or a union"
    closing = (
        "The dual is always an upper bound. Both programs have the value of the worst case "
        f"whenever {provisos}."
    )
    words = [Sentence("This is exact."), *(reason.words for reason in reasons), Sentence(closing)]
    return paragraph(*words)
