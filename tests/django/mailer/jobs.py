from django.contrib.auth.models import User

from pgweir import WithoutOverlapping
from pgweir.contrib.django.jobs import jobs


@jobs.job(middleware=[WithoutOverlapping("{name}")])
def sign_up(name: str) -> int:
    return User.objects.create(username=name).pk


@jobs.job(middleware=[WithoutOverlapping("echo")])
async def echo(word: str) -> str:
    return word
