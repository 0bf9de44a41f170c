create view weir_private.levels (level, rank, marker) as
values
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

-- The public functions and views that each level adds; a try_ form goes with its plain one.
-- Whatever is not named here is for the installing role alone.
create view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'schema_version', 'settings'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;
