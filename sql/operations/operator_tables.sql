-- What was spent and which jobs ended, in periods of ten minutes. See activity.sql.
create table weir_private.activity (
  period timestamptz primary key,
  totals jsonb not null  -- a list of objects with `measure`, `name` and `total`
);

-- What people have done to each target. See actions.sql.
create table weir_private.operator_actions (
  acted_at timestamptz not null,
  number bigint not null,
  topic text collate "C" not null,
  target text collate "C" not null,
  actor text not null,
  outcome text not null,
  primary key (topic, target, number)
);

create index operator_actions_recent on weir_private.operator_actions (acted_at);
