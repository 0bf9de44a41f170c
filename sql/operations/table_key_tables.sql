-- The text that the keys of a table's rows start with, for clients that make owners and actors from
-- rows. A regclass follows its table through a rename, and through a dump by its name.
create table weir_private.table_keys (
  relation regclass constraint table_keys_pkey primary key,
  prefix text collate "C" not null
);
