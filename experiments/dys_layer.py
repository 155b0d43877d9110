"""Training 20 point masses through our layer, through other QP layers, and with a penalty; then 4 to 64 of them."""

import time
import warnings

import casadi
import numpy as np
import qp_layers
import torch
from harness import arenas, in_parallel, judge, options, panels_of, spread, write_table
from layer_memory import added_peak

import safe_wrappers as sw
from safe_wrappers.guard.plan import BackupRollout
from safe_wrappers.sb3 import RolloutTraining, SafePolicy, SafetyLogger
from safe_wrappers.training.agents import make_envs
from safe_wrappers.training.settings import Settings
from safe_wrappers.training.task import Task

SWARMS, HORIZON, EPISODES = 16, 24, 50
OPERATIONS, SECONDS = 2e11, 20.0  # the two budgets
AGENTS, MOST_SECONDS, MOST_MB = (4, 8, 20, 32, 64), 10.0, 4000  # per update; past those, a method goes no further
SAFE_ALPHA, PENALTY_WEIGHT = 1.5, 30.0
OURS = {"ours": "implicit", "ours, Jacobian-free": "jacobian_free", "ours, straight-through": "straight_through"}
OURS |= {"ours, unrolled": "unrolled"}
LAYERS = {"unrolled ADMM": qp_layers.unrolled_admm, "elastiqp": qp_layers.elastiqp}
LAYERS |= {"moreau": qp_layers.moreau, "qpth": qp_layers.qpth}
COLOURS = {"ours": "#2563eb", "unrolled ADMM": "#e08a00", "elastiqp": "#dc2626", "penalty only": "#52607a"}
COLOURS |= {"moreau": "#16a34a", "qpth": "#9333ea"}


class Trainee:
    """Backpropagation through rollouts, the same for every method but for what stands between network and arena."""

    def __init__(self, method, agents, seed):
        warnings.simplefilter("ignore", sw.UnsafeStateWarning)  # the baselines run with no wrapper
        bare = {} if method in OURS else {"filter_in": "loss", "barrier_loss": PENALTY_WEIGHT}
        self.method, self.safety = method, SafetyLogger()
        self.settings = Settings(env="multi-agent", num_agents=agents, num_envs=SWARMS, algo="rollout", **bare)
        system = (task := Task(self.settings)).system
        if method in OURS:
            policy, own = SafePolicy, {"filter": sw.DYSFilter(system, solver=sw.DYS(gradient=OURS[method]))}
        elif method in LAYERS:
            policy, own = qp_layers.LayerPolicy, {"filter": sw.DYSFilter(system, alpha=SAFE_ALPHA)}
            own["layer"] = LAYERS[method]
        else:
            policy, own = SafePolicy, {"filter": sw.DYSFilter(system, alpha=SAFE_ALPHA), "project": False}
            own["barrier_weight"] = PENALTY_WEIGHT
        self.model = RolloutTraining(policy, make_envs(task), policy_kwargs=own, seed=seed, device="cpu")
        agent = system.agent
        follow, backend = BackupRollout.of(agent, system.structure), agent.backend()
        self.plan_step = casadi.n_nodes(casadi.cse(backend.trace(follow, follow.layout(backend.model).size)[1]))

    def update(self):
        """Returns the loss."""
        self.model.learn(SWARMS * HORIZON, self.safety, log_interval=None, reset_num_timesteps=False)
        return self.model.logger.name_to_value["train/loss"]

    def operations(self):
        """Floating-point operations in an update from the present states; docs/experiments.md gives the rules."""
        policy, agents, states = self.model.policy, self.settings.num_agents, self.model.env.get_attr("state")[0]
        n, k = 2 * agents, policy.filter.rows(states)[1].shape[1]
        plan_steps = 3 + np.abs(states[..., 2:4]).max(axis=2).mean() / self.settings.dt  # to brake at 1 m/s²
        actor = [*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()]
        factor, passes = 2 * k * n**2 + n**3 / 3, 200 * 16 * k
        layer = {
            **dict.fromkeys(OURS, 3 * passes + agents * plan_steps * self.plan_step),
            "unrolled ADMM": 3 * (factor + qp_layers.ADMM_STEPS * (4 * k * n + 2 * n**2)),
            "penalty only": 0,
        }.get(self.method, factor)
        return SWARMS * HORIZON * (6 * agents * sum(weights.numel() for weights in actor) + layer)

    @torch.no_grad()
    def score(self, episodes):
        def act(obs, state):
            if self.method in OURS:
                return self.model.predict({"obs": obs, "state": state}, deterministic=True)[0]
            observation = {"obs": torch.from_numpy(obs), "state": torch.from_numpy(state)}
            return self.model.policy.act(observation, explores=False)[1].numpy()

        return judge(arenas(self.settings, episodes), act) | {"training": self.safety.violations}


def train(method, seed, share, episodes):
    """Scores where each budget runs out, the loss against time, and the last weights."""
    Trainee(method, 20, seed).update()  # compiles
    trainee, curve, scores = Trainee(method, 20, seed), [], {}
    budgets, spent = {"time": share * SECONDS}, {"time": 0.0, "FLOPs": 0.0}
    if method in COLOURS:
        budgets["FLOPs"] = share * OPERATIONS
    while len(scores) < len(budgets):
        begun, loss = time.perf_counter(), trainee.update()
        spent["time"] += time.perf_counter() - begun
        spent["FLOPs"] += trainee.operations()
        curve.append((spent["time"], loss))
        for name in budgets.keys() - scores.keys():
            if spent[name] >= budgets[name]:
                scores[name] = trainee.score(episodes) | {"updates": len(curve), "seconds": spent["time"]}
    return scores, np.array(curve), trainee.model.policy.state_dict()


def scale(method, all_weights, sizes):
    """Seconds and added megabytes per update, for each size and seed, from the weights that ours has learned."""
    table = np.full((len(sizes), len(all_weights), 2), np.nan)
    for row, agents in zip(table, sizes, strict=True):
        for seed, weights in enumerate(all_weights):
            trainee = Trainee(method, agents, seed)
            trainee.model.policy.load_state_dict({k: v for k, v in weights.items() if k != "_extra_state"}, False)
            megabytes, begun = added_peak(trainee.update), time.perf_counter()
            trainee.update()
            row[seed] = time.perf_counter() - begun, megabytes
            if row[seed, 0] > MOST_SECONDS or megabytes > MOST_MB:
                row[:] = np.nan
                return table
    return table


def smoothed(curve, updates=12):
    """The loss is low while the agents are under way and near zero once they arrive, so it swings with the episodes."""
    return np.array([curve[max(end - updates, 0) : end].mean(axis=0) for end in range(1, len(curve) + 1)])


if __name__ == "__main__":
    given = options(__doc__)
    methods, scaled, seeds = [*OURS, "unrolled ADMM", "elastiqp", "penalty only"], list(COLOURS), range(given.seeds)
    budget, sizes = (1.0, EPISODES), AGENTS
    if given.quick:  # which needs no peer installed
        methods, scaled, budget, sizes = ["ours", "unrolled ADMM", "penalty only"], ["ours"], (0.005, 1), AGENTS[:1]
    results = iter(in_parallel(train, [(method, seed, *budget) for method in methods for seed in seeds]))
    runs = {method: [next(results) for _ in seeds] for method in methods}
    learned = [weights for _, _, weights in runs["ours"]]
    costs = dict(zip(scaled, in_parallel(scale, [(method, learned, sizes) for method in scaled]), strict=True))

    styles = {"updates": ",.0f", "seconds": ".0f", "training": ",.0f", "contact": ".1f", "success": ".1f"}
    styles["return"] = ".2f"
    rows = [
        [name, method, *(spread([run[0][name][key] for run in each], style) for key, style in styles.items())]
        for name in ("time", "FLOPs")
        for method, each in runs.items()
        if name in each[0][0]
    ]
    header = ["Equal", "Method", "Updates", "Seconds", "Contacts in training", "Contact %", "Success %", "Return"]
    write_table(given.out / "dys_layer.md", header, rows)
    rows = [
        [method, unit, *("past the cap" if np.isnan(each).any() else spread(each, ",.0f") for each in values)]
        for method, table in costs.items()
        for unit, values in (("ms", 1000 * table[..., 0]), ("MB", table[..., 1]))
    ]
    write_table(given.out / "dys_layer_scale.md", ["Method", "Per update", *(f"{n} agents" for n in sizes)], rows)

    figure, (left, *others) = panels_of(3)
    for method in filter(COLOURS.get, runs):
        times = np.linspace(0, budget[0] * SECONDS, 21)
        losses = np.array([np.interp(times, *smoothed(curve).T) for _, curve, _ in runs[method]])
        left.plot(times, losses.mean(axis=0), color=COLOURS[method])
        left.fill_between(times, losses.min(axis=0), losses.max(axis=0), color=COLOURS[method], alpha=0.15)
    left.set(title="Loss, 20 agents", xlabel="Seconds of training", ylim=(-0.8, 0.1))  # the penalty starts far above
    for index, (axes, title) in enumerate(zip(others, ("Seconds per update", "Added peak MB"), strict=True)):
        for method, table in costs.items():
            axes.loglog(sizes, table[..., index].mean(axis=1), "o-", color=COLOURS[method], label=method)
        axes.minorticks_off()
        axes.set(title=title, xlabel="Agents", xticks=sizes, xticklabels=sizes)
    figure.legend(*others[0].get_legend_handles_labels(), frameon=False, loc="outside right center")
    figure.savefig(given.out / "dys_layer.png", dpi=100)
