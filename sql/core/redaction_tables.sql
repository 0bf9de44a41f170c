-- A redaction notes its transaction here while it updates append-only tables. A table is the key,
-- since any role could set a setting.
create table weir_private.redacting (in_transaction xid8 primary key);

create sequence weir_private.redaction_ids minvalue -9223372036854775808;  -- see core/ids.sql
alter sequence weir_private.redaction_ids restart with 1;

-- The log of redactions.
create table weir_private.redactions (
  redaction_id bigint primary key default weir_private.next_id('weir_private.redaction_ids'),
  redacted_at timestamptz not null,
  rows_changed bigint not null,
  redacted_by text not null,
  owner text collate "C",
  lifecycle text collate "C",
  subject text collate "C",
  actor text collate "C",
  constraint redaction_has_one_target check (num_nonnulls(owner, subject, actor) = 1)
);

create trigger append_only before update or delete or truncate on weir_private.redactions
for each statement execute function weir_private.refuse_rewrite();
