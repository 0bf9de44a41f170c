"""The listings and their history keep the lifecycle's rules. Each query counts violations."""

from stress.world import QUOTA, USERS

CHECKS = {
    "no transition ever passed the quota": f"""
        select count(*) from (
          select sum((to_state = 'active')::integer - (from_state = 'active')::integer)
                   over (partition by subject::bigint % {USERS} order by history_id)
          from weir_private.history where lifecycle = 'listing' and from_state is not null
        ) running (active) where active > {QUOTA}""",
    "no plain insert passed the quota": f"""
        select count(*) from (
          select from listings where status = 'featured' group by user_id having count(*) > {QUOTA}
        ) too_full""",
    "no atomic bulk transition is there in part": """
        select count(*) from (
          select from weir_private.history where payload ? 'all_of'
          group by reason, payload having count(*) <> (payload -> 'all_of')::integer
        ) partial""",
    "every row is in the state that its history ends in": """
        select count(*) from listings left join (
          select distinct on (subject) subject, to_state from weir_private.history
          where lifecycle = 'listing' and to_state is not null order by subject, history_id desc
        ) last on subject = id::text
        where status is distinct from to_state""",
    "every publish has its charge and its job": """
        select count(*) from (
          select history_id from weir_private.history
          where kind = 'transition' and transition = 'publish'
          except (
            select history_id from weir_private.history join weir.credit_entries
              on (owner, entry_id) = (charged_owner, charge_entry_id)
            intersect
            select (args -> 'history_id')::bigint from weir.jobs)
        ) incomplete""",
}
