from pgweir.compat.django_tasks import framework

task = framework.task


@task
def describe(*args, **kwargs):
    return repr((args, kwargs)), None


@task(takes_context=True)
async def attempt(context):
    return context.attempt, context.task_result.status


@task
def fail(unfit=False):
    return {1, 2} if unfit else {}["missing"]
