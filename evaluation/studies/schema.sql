-- What each plan asked for when it last ran: a row for each model, env and set of options.
CREATE TABLE entries (
    plan        TEXT NOT NULL,      -- the plan's path from the database, or the name of another study
    model       TEXT NOT NULL,
    env         TEXT NOT NULL,
    options     TEXT NOT NULL,      -- those that differ from the defaults
    method      TEXT NOT NULL,      -- what the runs and steps of one recipe share
    run         TEXT,
    step        INTEGER,
    seed        INTEGER NOT NULL,   -- the first of `episodes` seeds
    episodes    INTEGER NOT NULL,
    rescore     INTEGER NOT NULL,   -- how many of the seeds after those a winner plays
    fingerprint TEXT,               -- of all that decides an episode, but its seed; null if the model is unfit
    failure     TEXT,
    score_range TEXT NOT NULL,      -- JSON, as are the rest
    notes       TEXT NOT NULL,
    provenance  TEXT NOT NULL,
    role        TEXT NOT NULL DEFAULT 'null',   -- in a race, a comparison, a test of robustness or a tournament
    PRIMARY KEY (plan, model, env, options)
);

-- Every episode ever played. Rows are only added.
CREATE TABLE episodes (
    fingerprint   TEXT NOT NULL,
    seed          INTEGER NOT NULL,
    return        REAL NOT NULL,
    length        INTEGER NOT NULL,
    ending        TEXT NOT NULL CHECK (ending IN ('terminated', 'truncated', 'capped')),
    success       INTEGER,
    info          TEXT,             -- JSON, as are the rest
    clipped       TEXT,
    agent_returns TEXT,
    PRIMARY KEY (fingerprint, seed)
) WITHOUT ROWID;

-- The episodes that count, with their labels. A winner's fresh seeds are left out.
CREATE VIEW results AS
SELECT plan, model, env, options, method, run, step, episodes.seed AS seed, return, length, ending, success, info
FROM entries JOIN episodes USING (fingerprint)
WHERE episodes.seed >= entries.seed AND episodes.seed < entries.seed + entries.episodes;
