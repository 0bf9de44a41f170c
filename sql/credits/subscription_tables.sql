-- Named plans, and who is on them.

create table weir_private.plans (
  plan text collate "C" constraint plans_pkey primary key,
  revision integer not null constraint plan_revision_is_positive check (revision > 0),
  definition jsonb not null,
  terms jsonb not null,          -- its allowances and budgets, in the ledger's units
  terms_since integer not null,  -- the revision that last changed those
  terms_at timestamptz not null,
  on_change text not null,       -- how that change reaches the subscribers
  rate_names text[] not null     -- of all its revisions, since open tickets may name any
);

-- What of a plan is read as it stands: its rates, slots and values.
create table weir_private.plan_limits (
  plan text collate "C" not null,
  kind text not null constraint limit_has_a_kind check (kind in ('rates', 'slots', 'values')),
  name text collate "C" not null,
  max bigint not null,
  per interval,
  prefix text,
  constraint plan_limits_pkey primary key (plan, kind, name)
);

-- `plan` is in force from `starts_at` on, and `earlier_plan` until then. Null is no plan.
create table weir_private.subscriptions (
  owner text collate "C" constraint subscriptions_pkey primary key,
  plan text collate "C",
  earlier_plan text collate "C",
  starts_at timestamptz not null,
  as_of timestamptz not null,       -- of the last change that was applied
  anchor timestamptz not null,      -- of its periods, unless the plan has its own
  terms_since integer,              -- of the terms that were carried to this owner
  budgets_due_at timestamptz        -- when the plan's budgets are to replace the present ones
);

create index subscriptions_by_terms on weir_private.subscriptions (plan, terms_since);

create index subscriptions_due
on weir_private.subscriptions (budgets_due_at) where budgets_due_at is not null;

create table weir_private.subscription_changes (
  owner text collate "C" not null,
  change_id bigint not null,
  plan text collate "C",
  as_of timestamptz not null,
  on_change text not null,
  created_at timestamptz not null,
  starts_at timestamptz not null,
  constraint subscription_changes_pkey primary key (owner, change_id)
);

-- The budgets of an owner's plan. One with a `prefix` becomes a budget of each spender that it
-- matches, when that first spends.
create table weir_private.planned_budgets (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  prefix text collate "C" not null,  -- '' for the whole owner
  every interval not null,
  months integer not null,
  max bigint not null,
  anchor timestamptz not null,
  time_zone text not null,
  constraint planned_budgets_pkey primary key (owner, bucket, prefix, every, months)
);

-- The id at which a budget was last cleared. It outlasts a plan that lacks the budget.
create table weir_private.cleared_budgets (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  path text collate "C" not null,
  every interval not null,
  months integer not null,
  counts_after bigint not null,
  constraint cleared_budgets_pkey primary key (owner, bucket, path, every, months)
);
