"""Players of known strength for PettingZoo's tic-tac-toe and connect four, and a plain loop to judge by."""

import functools

import numpy as np

TICTACTOE, CONNECT_FOUR = "pettingzoo:classic/tictactoe_v3", "pettingzoo:classic/connect_four_v3"


@functools.cache
def _lines(rows, columns):
    """For each cell, the winning lines through it, as sets of bits."""
    length, found = min(rows, 4), [[] for _ in range(rows * columns)]
    for row, column in np.ndindex(rows, columns):
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
            cells = [(row + down * k, column + right * k) for k in range(length)]
            if all(0 <= r < rows and 0 <= c < columns for r, c in cells):
                for r, c in cells:
                    found[r * columns + c].append(sum(1 << (r * columns + c) for r, c in cells))
    return found


def _moves(shape, taken):
    """The cell that each legal action fills. In connect four, a piece falls to the last free row."""
    if shape == (3, 3):
        return {cell: cell for cell in range(9) if not taken >> cell & 1}
    return {cell % 7: cell for cell in range(42) if not taken >> cell & 1}


@functools.cache
def _values(shape, mine, theirs, depth):
    """For each action, 0 unless it wins or loses by force within `depth` moves; the sooner, the larger."""
    values = {}
    for action, cell in _moves(shape, mine | theirs).items():
        after = mine | 1 << cell
        if any(after & line == line for line in _lines(*shape)[cell]):
            return {action: depth}
        values[action] = (
            -max(_values(shape, theirs, after, depth - 1).values(), default=0) if depth > 1 else 0
        )
    return values


def _best(obs, rng, depth):
    board = obs["observation"]
    mine, theirs = (sum(1 << int(cell) for cell in np.flatnonzero(board[..., side])) for side in (0, 1))
    values = _values(board.shape[:2], mine, theirs, depth)
    return rng.choice([action for action, value in values.items() if value == max(values.values())])


def win_or_block(obs, rng):
    """It takes a win, and otherwise any move that leaves the other side none."""
    return _best(obs, rng, 2)


def search(obs, rng):
    """It is perfect at tic-tac-toe, and looks four moves ahead in connect four."""
    return _best(obs, rng, 9 if obs["observation"].shape[0] == 3 else 4)


def plain_loop(env, seed, act):
    """Each agent's return, and the moves, as PettingZoo's own documentation has a game played."""
    env.reset(seed=seed)
    returns, moves = dict.fromkeys(env.possible_agents, 0.0), []
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        returns[agent] += reward
        action = None if terminated or truncated else act(agent, obs)
        moves += [] if action is None else [{agent: action}]
        env.step(action)
    return returns, moves
